from typing import get_args

import msgspec
import pytest

from baton_shared.sampling import ReasoningBudget, Sampling
from baton_shared.wire.capabilities import CAPABILITIES, FIRST_CAPABILITIES, StrictDecoder, minimal, needed_by
from baton_shared.wire.messages import Command, Source, StartRequest

PLAIN = StartRequest(
    request_id="a", phase="both", prompt=b"", outputs={0: []}, sampling=Sampling(max_tokens=1), root=b""
)
NESTED = msgspec.structs.replace(
    PLAIN,
    source=Source("url", b"boot"),
    sampling=Sampling(max_tokens=1, top_k=4, top_p=float("1"), reasoning_budget=ReasoningBudget(5, (), (7,))),
)


def names_in(encoded, name):
    for key, value in encoded.items():
        if isinstance(key, str) and key != "type":
            yield f"{name}.{key}"
            if isinstance(value, dict):
                yield from names_in(value, f"{name}.{key}")


@pytest.mark.parametrize("start", [PLAIN, NESTED])
def test_a_request_needs_just_the_fields_that_are_sent(start):
    body = msgspec.msgpack.encode(minimal(start))
    assert set(needed_by(start)) == set(names_in(msgspec.msgpack.decode(body), "Start")) <= CAPABILITIES
    assert "Start.sampling.top_p" not in set(needed_by(start))
    assert StrictDecoder(Command).decode(body) == start


def test_the_first_releases_requests_are_still_read_and_a_plain_one_needs_no_more():
    assert set(needed_by(PLAIN)) <= FIRST_CAPABILITIES <= CAPABILITIES


def test_an_unknown_field_is_refused_at_any_depth():
    start = msgspec.msgpack.decode(msgspec.msgpack.encode(NESTED))
    start["sampling"]["reasoning_budget"]["effort"] = 1
    with pytest.raises(msgspec.ValidationError, match="effort"):
        StrictDecoder(Command).decode(msgspec.msgpack.encode(start))


def test_no_command_keeps_structs_in_a_collection_where_their_fields_would_go_unchecked():
    def holds_struct(annotation):
        is_struct = isinstance(annotation, type) and issubclass(annotation, msgspec.Struct)
        return is_struct or any(map(holds_struct, get_args(annotation)))

    def check(struct):
        for field in msgspec.structs.fields(struct):
            if holds_struct(field.type):
                nested = (get_args(field.type) or [field.type])[0]
                assert field.type in (nested, nested | None), f"{struct.__name__}.{field.name}"
                check(nested)

    for command in get_args(Command):
        check(command)
