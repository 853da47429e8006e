"""Every use of torch's private interfaces. Check them all before raising torch's upper bound in pyproject.toml."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree

T = TypeVar("T", bound=Tensor)

# What another process needs in order to map a GPU allocation, in the form in which torch.multiprocessing sends it.
CudaIpcHandle = tuple[bytes, int, int, bytes, int, bytes, bool]

_TYPICAL_ROWS = 32  # oneDNN lays a weight out for products with about this many rows

# `parallel_for(begin, end, grain_size, function, argument)` is part of torch's stable C interface. It is looked up
# through torch's extension module, because a library's symbols include those of the libraries that it links.
parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p]

# The operation that a tensor subclass sees for `Tensor.to`.
CONVERSION = torch.ops.aten._to_copy.default
# `map_nested(kind, function, value)` applies the function to each instance of `kind` in nested tuples, lists and dicts.
map_nested = _pytree.tree_map_only


def tensor_without_storage(subclass: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> T:
    return Tensor._make_wrapper_subclass(subclass, shape, dtype=dtype, device=device)


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which a module keeps its parameters and its buffers. They accept any tensor as it is."""
    return module._parameters, module._buffers


def mark_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true."""
    vars(tensor)["_is_param"] = True


def onednn_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A linear layer that oneDNN computes, with the weight converted to oneDNN's layout once, in advance."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    return lambda source: torch.ops.mkldnn._linear_pointwise(source, packed, bias, "none", [], "")


def export_cuda_memory(tensor: Tensor) -> CudaIpcHandle:
    handle: CudaIpcHandle = tensor.untyped_storage()._share_cuda_()[1:]
    return handle


def import_cuda_memory(handle: CudaIpcHandle, device: torch.device) -> Tensor:
    """Map the memory that another process exported, as a tensor of bytes."""
    storage = torch.UntypedStorage._new_shared_cuda(device.index, *handle)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
