import json
import random
from typing import Any

import pytest

from baton_router.intake.body import MAX_NESTING, decode
from baton_shared.errors import RequestError


def nested(depth, rng):
    value = None
    for _ in range(depth):
        before, after = ("".join(rng.choices('[]{}"\\a', k=rng.randrange(5))) for _ in range(2))
        value = rng.choice([[before, value, after], {before: value, before + "z": after}])
    return value


def test_nesting_is_limited_exactly_whatever_the_strings_hold():
    rng = random.Random(1)
    for _ in range(100):
        value = nested(MAX_NESTING, rng)
        assert decode(json.dumps(value).encode(), Any) == value
        with pytest.raises(RequestError, match="nests more than 64"):
            decode(json.dumps(nested(MAX_NESTING + 1, rng)).encode(), Any)


def test_a_wide_body_is_not_deep():
    assert len(decode(json.dumps([{"a": [[], {}]}] * 1000).encode(), list)) == 1000


def test_nesting_beyond_the_interpreters_stack_is_the_same_refusal():
    with pytest.raises(RequestError, match="nests more than 64"):
        decode(b"[" * 10**5 + b"]" * 10**5, Any)
