import tracemalloc

import msgspec

from baton_shared.sampling import Logprobs

TOP = [(100_000 + rank, -rank / 7) for rank in range(20)]


def test_logprobs_go_on_the_wire_as_plain_lists():
    wire = msgspec.msgpack.encode([-0.5, TOP])
    assert msgspec.msgpack.encode(Logprobs(-0.5, TOP)) == wire
    decoded = msgspec.msgpack.decode(wire, type=Logprobs)
    assert decoded == Logprobs(-0.5, TOP) and decoded.top == TOP


def test_held_logprobs_take_little_more_memory_than_on_the_wire():
    wire = msgspec.msgpack.encode([[-0.5, TOP]] * 2000)
    tracemalloc.start()
    try:
        scores = msgspec.msgpack.decode(wire, type=list[Logprobs])
        num_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(scores) == 2000 and num_bytes < 3 * len(wire)
