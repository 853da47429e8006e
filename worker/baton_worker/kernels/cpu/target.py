"""The processor that the kernels are compiled for, and the few choices that follow from it."""

import functools
from typing import Literal

from llvmlite import binding as llvm
from msgspec import Struct


class Target(Struct, frozen=True, kw_only=True):
    triple: str
    cpu: str
    features: str  # as LLVM spells them: "+avx2,-avx512f"
    # True if the processor has 32 registers of 16 floats each. A tile then spans four strips.
    wide: bool
    # True if both sides of a bfloat16 product stay bfloat16. If the processor lacks the instruction for that, it is
    # emulated slowly.
    pairs: bool

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


class Bundle(Struct, frozen=True):
    """Kernels that are compiled together: those for a model of one dtype, or those that sample."""

    target: Target
    kernels: Literal["float32", "bfloat16", "sampling"]

    @property
    def narrow_operands(self) -> bool:
        """Whether activations are rounded to bfloat16 on their way into a product."""
        return self.kernels == "bfloat16" and self.target.pairs


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features()
    return Target(
        triple=llvm.get_process_triple(),
        cpu=llvm.get_host_cpu_name(),
        features=features.flatten(),
        wide=features.get("avx512f", False),
        pairs=features.get("avx512bf16", False),
    )


def has_bfloat16() -> bool:
    """Whether this processor multiplies bfloat16 faster than float32."""
    return host().pairs
