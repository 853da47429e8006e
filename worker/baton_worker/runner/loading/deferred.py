"""Weights that stay in their files until they are used, so that only one is in memory at a time.

A checkpoint's tensors are mapped from its files, which takes no memory of the process's own. But transformers converts
and joins them, and would keep all the results. A deferred tensor only remembers its parts, and joins them for each use.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn

from baton_worker.kernels import torch_private

aten = torch.ops.aten


class DeferredTensor(Tensor):
    """The concatenation of `parts` along `axis`, in this tensor's dtype and on its device.

    Every operation on it computes it anew, and gives an ordinary tensor. Taking one expert, or some rows of
    an embedding, computes only those.
    """

    parts: Sequence[Tensor]
    axis: int

    def __new__(cls, parts: Sequence[Tensor], axis: int, dtype: torch.dtype, device: torch.device) -> Self:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        self = torch_private.tensor_without_storage(cls, shape, dtype, device)
        self.parts, self.axis = parts, axis % len(shape)
        return self

    @classmethod
    def of(cls, tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
        """Like `tensor.to(device, dtype)`. A vector is converted at once, because it is small."""
        dtype, device = dtype or tensor.dtype, device or tensor.device
        return cls([tensor], 0, dtype, device) if tensor.ndim > 1 else computed(tensor).to(device, dtype)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is aten.select.int and args[1] == 0:
            return _select(args[0], args[2])
        if function is aten.embedding.default:
            return _gather(args[0], args[1])
        if function is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dtype == torch.int64:
            return _gather(args[0], args[1][0])
        args, kwargs = torch_private.map_nested(DeferredTensor, computed, (args, kwargs or {}))
        return function(*args, **kwargs)


class PlannedTensor(DeferredTensor):
    """What transformers is given to load. The operations with which it converts a checkpoint are deferred too."""

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *others = args
        if function in (aten.alias.default, aten.detach.default):
            return cls(first.parts, first.axis, first.dtype, first.device)
        if function is torch_private.CONVERSION:
            return cls.of(first, kwargs.get("dtype"), kwargs.get("device"))
        if function is aten.transpose.int:
            one, other = (axis % first.ndim for axis in others)
            axis = {one: other, other: one}.get(first.axis, first.axis)
            return cls([part.transpose(one, other) for part in first.parts], axis, first.dtype, first.device)
        if function is aten.unsqueeze.default and others == [0]:
            return cls([part.unsqueeze(0) for part in first.parts], first.axis + 1, first.dtype, first.device)
        if function is aten.stack.default and others in ([], [0]):
            return torch.cat([part.unsqueeze(0) for part in first])
        if function is aten.cat.default:
            axis = others[0] if others else 0
            if len({part.shape[:axis] + part.shape[axis:][1:] for part in first}) == 1:  # Or else torch raises.
                return cls(first, axis, first[0].dtype, first[0].device)
        return super().__torch_dispatch__(function, types, args, kwargs)


def computed(tensor: Tensor) -> Tensor:
    """The tensor as an ordinary one. If a file has it in just this form, it stays mapped from that file."""
    if not isinstance(tensor, DeferredTensor):
        return tensor
    if len(tensor.parts) == 1 and (tensor.parts[0].dtype, tensor.parts[0].device) == (tensor.dtype, tensor.device):
        return computed(tensor.parts[0]).contiguous()
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    _copy(tensor, result)
    return result


def replace_weights(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer in turn. Tied ones stay tied."""
    places: dict[int, list[tuple[Any, str]]] = {}
    for module in model.modules():
        for tensors in torch_private.own_tensors(module):
            for name, tensor in tensors.items():
                if tensor is not None:
                    places.setdefault(id(tensor), []).append((tensors, name))
    for tied in places.values():
        holder, name = tied[0]
        old = holder[name]
        new = replace(old)
        if isinstance(old, nn.Parameter):
            torch_private.mark_as_parameter(new)  # `nn.Parameter(new)` would compute a deferred tensor.
        for holder, name in tied:
            holder[name] = new


def compute_weights(model: nn.Module) -> None:
    """Put all of the model's weights into memory for good, each straight on its device."""
    replace_weights(model, computed)


def _copy(source: Tensor, target: Tensor) -> None:
    """Copy part by part, so that no second tensor of the whole size is made."""
    if not isinstance(source, DeferredTensor):
        target.copy_(source)
        return
    places = target.split([part.shape[source.axis] for part in source.parts], source.axis)
    for part, place in zip(source.parts, places, strict=True):
        # A part that narrows its own parts must round them, even if they are then widened again.
        may_round = isinstance(part, DeferredTensor) and part.dtype != source.dtype
        _copy(computed(part) if may_round else part, place)


def _select(stack: DeferredTensor, index: int) -> Tensor:
    """`stack[index]`, computed from only the parts that it needs."""
    index = range(len(stack))[index]
    if stack.axis == 0:
        for part in stack.parts:
            if index < len(part):
                return part[index].to(stack.device, stack.dtype)
            index -= len(part)
    return torch.cat([part[index] for part in stack.parts], stack.axis - 1).to(stack.device, stack.dtype)


def _gather(table: DeferredTensor, indexes: Tensor) -> Tensor:
    """`table[indexes]`, computed from only the parts that it needs."""
    indexes = indexes.cpu().contiguous()  # They can then index a part on any device.
    if table.axis or len(table.parts) == 1:
        rows = [part[indexes] for part in table.parts]
        return torch.cat(rows, table.axis - table.ndim).to(table.device, table.dtype)
    starts = torch.tensor([0, *accumulate(map(len, table.parts[:-1]))])
    owners = torch.bucketize(indexes, starts, right=True) - 1
    result = torch.empty(*indexes.shape, *table.shape[1:], dtype=table.dtype, device=table.device)
    for owner in owners.unique().tolist():
        is_owned = owners == owner
        result[is_owned] = table.parts[owner][indexes[is_owned] - starts[owner]].to(table.device, table.dtype)
    return result
