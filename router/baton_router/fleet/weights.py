"""Decides whose weights answer under the model's name. No I/O.

The decision depends only on what the workers state, so every router comes to the same one.
"""

from collections.abc import Collection

from msgspec import Struct


class Claim(Struct, frozen=True):
    """What a worker says about its weights."""

    weights: str  # the fingerprint
    # Claims that have a name in common are versions of one model. The names are the fingerprint, the value of
    # `--version-of` and the name on Hugging Face.
    names: frozenset[str]
    since: float  # when the fleet began to serve this model, as far as the worker knows


class ServedModel(Struct, frozen=True):
    senior: Claim
    names: frozenset[str]

    def includes(self, claim: Claim) -> bool:
        return not self.names.isdisjoint(claim.names)


def served_model(claims: Collection[Claim]) -> ServedModel | None:
    """The model that was there first, with all of its versions. A worker that joins later cannot displace it."""
    if not claims:
        return None
    senior = min(claims, key=lambda claim: (claim.since, claim.weights))
    names, others = senior.names, {claim.names for claim in claims}
    while versions := {other for other in others if not names.isdisjoint(other)}:
        names = names.union(*versions)
        others -= versions
    return ServedModel(senior, names)
