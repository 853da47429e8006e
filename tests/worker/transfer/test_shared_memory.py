"""Blocks that are copied straight out of another worker's pool."""

import sys
from pathlib import Path

import msgspec
import pytest
import torch

from baton_worker import metrics
from baton_worker.settings import WorkerSettings
from baton_worker.transfer import mapped_pool
from tests.checkpoints import greedy
from tests.engines import generate, running
from tests.steps import load, random_tokens

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Pools are shared on Linux only.")

SETTINGS = WorkerSettings(model="tiny", block_size=16)
PROMPT = random_tokens(300)


def copied():
    return metrics.REGISTRY.get_sample_value("baton_worker_copied_blocks_total")


@pytest.mark.parametrize(
    ("source", "target", "num_copied"), [("auto", "auto", 19), ("tcp", "auto", 0), ("auto", "tcp", 0)]
)
async def test_a_hand_off_is_copied_if_both_workers_allow_it(tiny_model, source, target, num_copied):
    before = copied()
    async with (
        running(load(tiny_model, transport=source), SETTINGS) as context,
        running(load(tiny_model, transport=target), SETTINGS) as engine,
    ):
        answer = await generate(engine, PROMPT, 8, context=context)
    assert answer.tokens == greedy(tiny_model, PROMPT, 8)
    assert copied() - before == num_copied


async def test_an_idle_worker_has_the_host_supply_a_tenth_of_its_pool_past_what_was_used(tiny_model):
    async with running(load(tiny_model), SETTINGS) as engine:
        pool, memory = engine.scheduler.pool, engine.runner.shared.mappings[0].handle
        await generate(engine, PROMPT, 1)
        while await engine.executor.touch_ahead(pool.num_used):
            pass
        num_resident = Path(memory.memory.link).stat().st_blocks * 512 / memory.page_bytes
        assert num_resident == pytest.approx(19 + pool.num_pages / 10, abs=2)
        assert (await generate(engine, PROMPT, 8)).tokens == greedy(tiny_model, PROMPT, 8)


async def test_a_block_that_is_given_away_while_it_is_copied_is_recomputed(tiny_model, monkeypatch):
    async with running(load(tiny_model), SETTINGS) as peer, running(load(tiny_model), SETTINGS) as engine:
        await generate(peer, PROMPT, 1)
        pool, copy = peer.scheduler.pool, mapped_pool._PeerPools.copy

        def evict_and_copy(self, pages):
            taken = [pool.allocate(0) for _ in range(pool.num_pages - 5)]  # all but the prompt's first five
            for block in taken:
                peer.runner.store.pool[block.pages[0]] = 0xFF
                pool.release(block)
            copy(self, pages)

        monkeypatch.setattr(mapped_pool._PeerPools, "copy", evict_and_copy)
        answer = await generate(engine, PROMPT, 8, peer=peer)
    assert answer.tokens == greedy(tiny_model, PROMPT, 8)
    assert answer.num_cached_tokens == 5 * 16


def test_only_a_pool_that_is_here_alike_and_readable_is_opened(caplog):
    def pools(page_bytes=64, order="plain"):
        return mapped_pool.SharedPools([mapped_pool.Mapping.allocate(4, page_bytes, torch.device("cpu"))], order)

    def altered(change):
        introduction = msgspec.msgpack.decode(theirs.introduction)
        change(introduction)
        return msgspec.msgpack.encode(introduction)

    ours, theirs = pools(), pools()
    assert ours.open(theirs.introduction)
    assert pools(page_bytes=32).open(theirs.introduction) is None
    assert pools(order="strips").open(theirs.introduction) is None
    assert ours.open(altered(lambda peer: peer["epochs"].update(name="of another host"))) is None
    assert not caplog.text
    assert ours.open(altered(lambda peer: peer["handles"][0].update(seal=b"other"))) is None
    assert "come over TCP" in caplog.text
