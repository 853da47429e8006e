import json
import random
from typing import Any

import pytest

from baton_router.intake import body
from baton_router.intake.body import MAX_NESTING, MAX_STRINGS, decode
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


def count_marks(value):
    """How many arrays and objects, keys, and commas the JSON of `value` has outside its strings."""
    if not isinstance(value, list | dict):
        return 0, 0, 0
    inner = map(count_marks, value.values() if isinstance(value, dict) else value)
    own = (1, len(value) if isinstance(value, dict) else 0, max(0, len(value) - 1))
    return tuple(map(sum, zip(own, *inner, strict=True)))


@pytest.mark.parametrize("slice_bytes", [1, 2, 7, 2**18])
def test_counts_are_limited_exactly_whatever_the_strings_hold(monkeypatch, slice_bytes):
    rng, rows = random.Random(2), body.MAX_COUNTS
    monkeypatch.setattr(body, "_SLICE_BYTES", slice_bytes)
    for _ in range(50):
        value = {"a:,": [nested(5, rng), "".join(rng.choices('[{:,"\\', k=20)), nested(5, rng)]}
        data = json.dumps(value).encode()
        for (marks, _, what), count in zip(rows, count_marks(value), strict=True):
            monkeypatch.setattr(body, "MAX_COUNTS", [(marks, count, what)])
            assert decode(data, Any) == value
            monkeypatch.setattr(body, "MAX_COUNTS", [(marks, count - 1, what)])
            with pytest.raises(RequestError, match=what):
                decode(data, Any)


def test_strings_are_counted_by_the_quotes_that_are_not_escaped():
    assert len(decode(json.dumps(['"\\'] * MAX_STRINGS).encode(), list)) == MAX_STRINGS
    with pytest.raises(RequestError, match="strings"):
        decode(json.dumps(["\\"] * (MAX_STRINGS + 1)).encode(), list)
