"""This processor, with the kernels shaped as for others."""

from msgspec import structs

from baton_worker.kernels.cpu import target

_HOST = target.host()
_WITHOUT_AMX = structs.replace(_HOST, features=_HOST.features.replace("+amx-bf16", "-amx-bf16"))

# The tiles and bfloat16 operands of AVX-512, and the tiles and float32 operands of AVX2 and NEON.
SHAPES = {
    "wide": structs.replace(_WITHOUT_AMX, wide=True, pairs=True),
    "narrow": structs.replace(_WITHOUT_AMX, wide=False, pairs=False),
}
