"""Completes the CPU's recorded ops with those for a decoder that has several residual streams."""

from typing import Any

from torch import Tensor

from baton_worker.kernels.cpu import ops
from baton_worker.runner.backends.cpu_buffers import StepInputs
from baton_worker.runner.backends.cpu_ops import SingleStreamOps, strided
from baton_worker.runner.decoder.specs import Norm


class RecordedOps(SingleStreamOps):
    """An `Ops`. With several streams, `residual` only collects a part's result, which the next read hands to them."""

    def __init__(self, step: StepInputs) -> None:
        super().__init__(step)
        self._streams: Tensor | None = None
        self._injection: Tensor | None = None

    def read_streams(self, norm: Norm) -> Tensor:
        if self._streams is None:
            self._streams = self._buffers.residual(len(norm.weight))
            self._add_to_streams(self.residual, ops.STORE)
        elif self._injection is not None:
            self._add_to_streams(self.residual, ops.ADD, *strided(self._injection))
        self._injection = None
        self._buffers.release()
        return self._normalize(self._streams, norm, ops.STORE, self._buffers.take(len(norm.weight)))

    def mix_streams(self, normed: Tensor, gates: Tensor, injection: Tensor, num_streams: int) -> Tensor:
        self._injection, result = injection, self._buffers.take(normed.shape[1] // num_streams)
        shape = self._rows, num_streams, result.shape[1]
        self.recorded.append(ops.MixStreams(*shape, *strided(normed), *strided(gates), *strided(result)))
        return result

    def match_streams(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        result, shape = self._buffers.take(key.shape[1]), (self._rows, key.shape[1] // value.shape[1], value.shape[1])
        self.recorded.append(
            ops.MatchStreams(*shape, *strided(query), *strided(key), *strided(value), *strided(result))
        )
        return result

    def add_to_streams(self, source: Tensor) -> None:
        self._add_to_streams(source, ops.ADD)

    def _add_to_streams(self, source: Tensor, ending: int, *injection_fields: Any) -> None:
        streams, width = self._streams, self.residual.shape[1]
        assert streams is not None
        target = self._rows, streams.shape[1] // width, width, *strided(streams)
        is_shared = source is self.residual
        self.recorded.append(ops.AddToStreams(*target, *strided(source), is_shared, ending, *injection_fields))

    def _keep_wanted_rows(self, source: Tensor) -> Tensor:
        source = super()._keep_wanted_rows(source)
        if self._streams is not None and self._injection is not None:
            self._streams, self._injection = self._wanted_of_residual(self._streams), self._wanted_of(self._injection)
        return source
