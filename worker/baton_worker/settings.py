"""A worker's settings."""

from typing import Annotated, Literal

from msgspec import Meta

from baton_shared.messages import Role
from baton_shared.settings import MemberSettings
from baton_worker.gpus import is_gpu

# A GPU is there for the model. A host has other work, so by default the cache takes only a part of what is unused.
GPU_MEMORY_FRACTION = 0.9
HOST_CACHE_SHARE = 0.4

Count = Annotated[int, Meta(ge=1)]
Policy = Literal["max-utilization", "guaranteed-no-evict"]


class WorkerSettings(MemberSettings, kw_only=True, frozen=True):
    role: Annotated[Role, Meta(description="The phase that this worker is for.")] = "generation"
    name: Annotated[
        Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}\Z")] | None,
        Meta(description="The worker's name in headers and logs. By default its role and a random suffix."),
    ] = None
    port: Annotated[int, Meta(ge=0, le=65535, description="The port of the relay; 0 takes a free one.")] = 0
    advertise: Annotated[str | None, Meta(description="The host that peers dial, if it is not --host.")] = None
    device: Annotated[str, Meta(description="A torch device, or auto for a GPU where there is one.")] = "auto"
    tensor_parallel: Annotated[
        int, Meta(ge=1, le=64, description="How many GPUs, from --device on, divide the model among them.")
    ] = 1
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Meta(description="With auto, bfloat16 where the device has it and float32 elsewhere."),
    ] = "auto"
    threads: Annotated[Count | None, Meta(description="CPU threads. By default one for each core.")] = None
    kv_cache_tokens: Annotated[Count | None, Meta(description="The cache's capacity in tokens.")] = None
    memory_fraction: Annotated[
        Annotated[float, Meta(gt=0, lt=1)] | None,
        Meta(description="The share of the device's memory for weights and cache, if --kv-cache-tokens is unset."),
    ] = None
    device_sharers: Annotated[Count, Meta(description="How many workers divide this device's memory and cores.")] = 1
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Meta(description="The most tokens in a prompt plus its answer. By default the model's, fitted to the cache."),
    ] = None
    block_size: Annotated[int, Meta(ge=16, le=256, multiple_of=16, description="Tokens in a block.")] = 64
    step_tokens: Annotated[
        Count | None,
        Meta(description="The most tokens that one step computes. By default 512; on a GPU 2048, or 8192 for context."),
    ] = None
    max_running: Annotated[Count, Meta(description="The most sequences in one step.")] = 128
    max_waiting: Annotated[Count, Meta(description="The most sequences beyond those; more get a 429.")] = 256
    policy: Annotated[
        Policy, Meta(description="Admit freely and preempt, or reserve each sequence's blocks to its end.")
    ] = "max-utilization"
    lease_seconds: Annotated[float, Meta(gt=0, le=3600, description="How long an unrenewed lease lasts.")] = 30.0
    transport: Annotated[
        Literal["auto", "tcp"],
        Meta(description="With auto, workers on one Linux host copy blocks out of each other's memory."),
    ] = "auto"
    random_weights: Annotated[bool, Meta(description="Make the weights up, to measure a bare config.")] = False
    simulate: Annotated[bool, Meta(description="Run a timing model instead of the weights.")] = False
    step_ms: Annotated[float, Meta(ge=0, le=60_000, description="A simulated step's time; 0 is unpaced.")] = 7.0

    @property
    def step_budget(self) -> int:
        """A GPU needs large steps to be busy, but in a generation worker every stream waits for each of them."""
        if self.step_tokens is None and is_gpu(self.device):
            return 8192 if self.role == "context" else 2048
        return self.step_tokens or 512
