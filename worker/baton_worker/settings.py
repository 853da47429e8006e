"""A worker's settings."""

from typing import Annotated, Literal

from msgspec import Meta

from baton_shared.settings import Group, MemberSettings, setting
from baton_shared.wire.messages import Role
from baton_worker.gpus import is_gpu

# Without --memory-fraction, a worker takes most of a GPU's memory.
# A host runs other programs too, so there the KV cache takes only a part of the unused memory.
GPU_MEMORY_FRACTION = 0.9
HOST_CACHE_SHARE = 0.4

CORES_VARIABLE = "BATON_CORES_FILE"  # `baton up` sets it for workers that are to lend each other their idle cores

Count = Annotated[int, Meta(ge=1)]
Policy = Literal["max-utilization", "guaranteed-no-evict"]


class WorkerSettings(MemberSettings, kw_only=True, frozen=True):
    role: Annotated[
        Role, setting(Group.FLEET, "The phase that this worker runs: context (prefill) or generation (decode).")
    ] = "generation"
    name: Annotated[
        Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}\Z")] | None,
        setting(Group.FLEET, "The worker's name in headers and logs. By default it is the role with a random suffix."),
    ] = None
    version_of: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        setting(
            Group.FLEET,
            "Says that this worker's weights are a version of the fleet's model, so that they may serve beside other "
            "weights. Give the fingerprint of those weights, as `baton status` shows it, or any name that the "
            "workers of all versions are given.",
        ),
    ] = None
    port: Annotated[
        int,
        setting(
            Group.NETWORK,
            "The port on which routers and other workers reach this worker. With 0, a free port is chosen.",
            ge=0,
            le=65535,
        ),
    ] = 0
    advertise: Annotated[
        str | None,
        setting(
            Group.NETWORK,
            "The address at which routers and other workers reach this worker, if it differs from --host.",
        ),
    ] = None
    device: Annotated[
        str, setting(Group.DEVICE, "A torch device, such as cpu or cuda:1. With auto, a GPU is used if there is one.")
    ] = "auto"
    tensor_parallel: Annotated[
        int,
        setting(
            Group.DEVICE,
            "How many GPUs one worker splits the model across. They are consecutive, and start at --device.",
            ge=1,
            le=64,
        ),
    ] = 1
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        setting(
            Group.MODEL,
            "The number format to compute in. With auto, it is bfloat16 if the device supports that natively, and "
            "otherwise float32.",
        ),
    ] = "auto"
    threads: Annotated[
        Count | None,
        setting(
            Group.DEVICE,
            "How many CPU threads a worker computes with. By default, one for each core in its share of the host, "
            "and under `baton up` also the cores of idle workers.",
        ),
    ] = None
    kv_cache_tokens: Annotated[
        Count | None,
        setting(
            Group.CACHE, "How many tokens the KV cache holds. By default its size follows from the available memory."
        ),
    ] = None
    memory_fraction: Annotated[
        Annotated[float, Meta(gt=0, lt=1)] | None,
        setting(
            Group.CACHE,
            "The fraction of the device's memory to use for the weights and the KV cache. It applies only if "
            "--kv-cache-tokens is unset.",
        ),
    ] = None
    device_sharers: Annotated[
        Count,
        setting(
            Group.DEVICE, "How many workers run on this device. Each takes an equal share of its memory and cores."
        ),
    ] = 1
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        setting(
            Group.MODEL,
            "The most tokens that a prompt and its answer may have together. By default it is the model's own limit,"
            " lowered if the KV cache is smaller.",
        ),
    ] = None
    block_size: Annotated[
        int, setting(Group.CACHE, "How many tokens one block of the KV cache holds.", ge=16, le=256, multiple_of=16)
    ] = 64
    step_tokens: Annotated[
        Count | None,
        setting(
            Group.SCHEDULING,
            "The most tokens that one step (a forward pass) computes. By default it is 512 on a CPU. On a GPU it is "
            "2048 for a generation worker and 8192 for a context worker.",
        ),
    ] = None
    max_running: Annotated[
        Count, setting(Group.SCHEDULING, "The most sequences that a worker computes in one step.")
    ] = 128
    max_waiting: Annotated[
        Count,
        setting(
            Group.SCHEDULING,
            "The most sequences that may wait in a worker's queue. When the queues are full, requests get a 429.",
        ),
    ] = 256
    policy: Annotated[
        Policy,
        setting(
            Group.SCHEDULING,
            "With max-utilization, a sequence starts once its prompt fits in the KV cache, and may be preempted "
            "later. With guaranteed-no-evict, it starts only when its longest possible answer fits too, and is never"
            " preempted.",
        ),
    ] = "max-utilization"
    lease_seconds: Annotated[
        float,
        setting(
            Group.CACHE,
            "How long a context worker keeps a prompt's blocks for the generation worker, unless the router renews "
            "the lease.",
            gt=0,
            le=3600,
        ),
    ] = 30.0
    transport: Annotated[
        Literal["auto", "tcp"],
        setting(
            Group.NETWORK,
            "How KV blocks move between workers. With auto, workers on the same Linux host copy them from each "
            "other's memory, and all others use TCP.",
        ),
    ] = "auto"
    random_weights: Annotated[
        bool, setting(Group.TESTING, "Use random weights, to measure a model's speed without downloading its weights.")
    ] = False
    simulate: Annotated[
        bool, setting(Group.TESTING, "Run no model. The worker makes up tokens at the pace that --step-ms sets.")
    ] = False
    step_ms: Annotated[
        float,
        setting(
            Group.TESTING,
            "How long a step takes with --simulate. With 0, steps run as fast as they can.",
            ge=0,
            le=60_000,
        ),
    ] = 7.0

    @property
    def step_budget(self) -> int:
        """The most tokens in one step.

        A GPU needs large steps to stay busy. A generation worker takes smaller ones, because a long step delays the
        next token of every stream.
        """
        if self.step_tokens is None and is_gpu(self.device):
            return 8192 if self.role == "context" else 2048
        return self.step_tokens or 512
