import asyncio

import pytest

from baton_router.intake.threads import call_with_break, run_in_thread

LARGE = bytes(2**21)


def test_a_long_call_that_fails_does_not_block_the_next():
    with pytest.raises(ValueError, match="invalid literal"):
        call_with_break(int, LARGE)
    assert call_with_break(len, LARGE) == len(LARGE)


def test_a_small_body_does_not_wait_for_a_long_call():
    def decode_a_small_body_meanwhile(_):
        return asyncio.run(asyncio.wait_for(run_in_thread("other", call_with_break, len, b"{}"), 10))

    assert call_with_break(decode_a_small_body_meanwhile, LARGE) == 2
