"""The real scheduler and cache under seeded random events, around a model that notices any wrong block."""

import random
from array import array
from collections import Counter

import pytest

from baton_shared.block_keys import Chain, path_tokens
from baton_worker.cache.block_table import BlockTable
from baton_worker.cache.pool import Pool
from baton_worker.cache.prompt import Prompt
from baton_worker.engine.scheduler import Scheduler
from baton_worker.engine.sequence import SequenceStatus
from tests.worker.engine.toy_model import BLOCK, KINDS, ToyRunner, expected, new_sequence, settings

MAX_LENGTH = 60


def blocks_of(block_table):
    return [block for blocks in block_table._blocks for block in blocks.values()]


class World:
    """One worker. A sequence that finishes a context phase comes back to it, to pull from an oracle."""

    def __init__(self, kinds, policy, seed):
        self.random = random.Random(seed)
        self.kinds, self.policy = kinds, policy
        step_tokens = self.random.choice([3, 8, 16, 64])
        smallest = sum(kind.num_pages * kind.peak_blocks(MAX_LENGTH, step_tokens) for kind in kinds)
        self.pool = Pool(kinds, int(smallest * self.random.choice([1, 1.3, 2, 5])))
        self.pool.shares[b"c"].weight = self.random.choice([1, 1, 0.5, 3])
        self.step_tokens = step_tokens
        self.runner = ToyRunner(kinds, self.pool.num_pages)
        self.scheduler = Scheduler(self.pool, settings(policy=policy, step_tokens=step_tokens, max_running=6))
        self.open = {}  # each sequence, and all the tokens that it should end with
        self.leases = []
        self.history = [[1]]
        self.published = set()
        self.num_finished = self.num_ahead = self.num_sat_out = 0

    def admit(self):
        earlier = self.random.choice(self.history)
        prompt = earlier[: self.random.choice([len(earlier), self.random.randint(1, len(earlier))])]
        prompt = (prompt + self.random.choices(range(3), k=self.random.choice([0, 1, 5, 20])))[: MAX_LENGTH - 1]
        max_tokens = self.random.randint(1, min(25, MAX_LENGTH - len(prompt)))
        answer = expected(self.kinds, prompt, max_tokens)
        tenant = self.random.choice([b"a", b"a", b"a", b"b", b"c"])
        request = {
            "sampling": {"score_prompt": self.random.random() < 0.1, "grammar": self.random.choice([None] * 5 + ["g"])},
            "shared": Prompt(tenant * 32, array("I", prompt).tobytes(), BLOCK),
            "phase": self.random.choice(["both", "both", "context"]),
            "priority": self.random.choice([0, 0, 1]),
            "tenant": tenant,
        }
        choices = []
        for _ in range(self.random.choice([1, 1, 1, 3])):
            output = answer[: self.random.choice([0, 0, self.random.randrange(max_tokens)])]
            choices.append(sequence := new_sequence(self.pool, prompt, max_tokens, output, **request))
            if self.random.random() < 0.3:
                sequence.num_at_source = self.random.randrange(len(sequence.token_ids))
            self.open[sequence] = prompt + answer
        self.history.append(prompt + answer)
        self.scheduler.add(*choices)

    def give_masks(self):
        """Here a mask is just the position that it is meant for."""
        for sequence in self.open:
            if sequence.awaits_mask and self.random.random() < 0.7:
                sequence.mask, sequence.awaits_mask = len(sequence.token_ids), False

    def cancel(self):
        if self.open:
            sequence = self.random.choice(list(self.open))
            del self.open[sequence]
            self.scheduler.remove(sequence)

    def release_lease(self):
        if self.leases:
            self.leases.pop(self.random.randrange(len(self.leases))).release()

    def reset(self):
        self.scheduler.reset(self.random.choice([None, b"a"]))

    def pull(self):
        for sequence in [sequence for sequence in self.open if sequence.missing]:
            if self.random.random() < 0.1:
                self.scheduler.pull_failed(sequence)
                continue
            kind, index = sequence.missing[0]
            num_tokens = sequence.block_table.num_computed
            data = self._true_block(sequence.chain, num_tokens, kind, index)
            self.runner.write_block(kind, sequence.block_table.block(kind, index).pages, data)
            self.scheduler.pulled(sequence)

    def prefetch(self):
        """Take pages and write to them at any moment, as a prefetch does."""
        blocks = [self.pool.allocate(0) for _ in range(min(3, self.pool.num_available // self.kinds[0].num_pages))]
        for block in blocks:
            self.runner.write_block(0, block.pages, b"[]")
            self.pool.release(block)

    def squeeze(self):
        """Hold all the room that there is, so that whoever grows next is preempted."""
        if self.policy == "max-utilization":
            self.leases.append(block_table := BlockTable(self.pool, Chain(bytes(32), array("I"), BLOCK), b""))
            for index in range(self.pool.num_available // self.kinds[0].num_pages):
                block_table._put(0, index, self.pool.allocate(0))

    def disturb(self):
        events = {self.admit: 0.2, self.cancel: 0.03, self.release_lease: 0.2, self.reset: 0.01, self.pull: 0.8}
        for event, chance in (events | {self.prefetch: 0.05, self.squeeze: 0.02, self.give_masks: 0.7}).items():
            if self.random.random() < chance and (event != self.admit or len(self.open) < 10):
                event()

    def step(self, during=lambda: None):
        self.poison_free_pages()
        plan = self.scheduler.schedule()
        self.check_plan(plan)
        while plan:
            ahead = self.scheduler.schedule_ahead(plan) if plan.sequences else None
            for span in ahead.step.spans if ahead else ():  # as if the runner had read them at once
                span.tables = [table.copy() for table in span.tables]
            during()
            self.poison_free_pages()
            results = self.runner.run(plan.step)
            self.record(plan, results)
            if plan := ahead:
                self.num_ahead += 1
                plan.step.continue_from(results)
        self.check()

    def poison_free_pages(self):
        for page in self.pool._free:
            self.runner.pages[page] = [None] * BLOCK

    def record(self, plan, results):
        for sequence, result in self.scheduler.record(plan, results):
            assert result.token_id == self.open[sequence][len(sequence.token_ids) - 1]
            if sequence.scores:
                assert [score.chosen for score in sequence.scores] == list(range(sequence.num_prompt_tokens - 1))
            if len(sequence.token_ids) == sequence.final_length:
                del self.open[sequence]
                self.num_finished += 1
                if sequence.finish_reason():
                    self.scheduler.remove(sequence)
                else:
                    self.scheduler.detach(sequence)
                    self.leases.append(sequence.block_table)

    def check_plan(self, plan):
        assert sum(len(span.token_ids) for span in plan.step.spans) <= self.step_tokens
        assert len(self.scheduler.running) <= 6
        for draw in [span.draw for span in plan.step.spans if span.draw]:
            assert draw.allowed == (draw.position if draw.sampling.grammar else None)
        for sequence in self.scheduler.running:
            if sequence.status is SequenceStatus.RUNNING and sequence.num_uncomputed == 1:
                assert (sequence in plan.sequences) != sequence.awaits_mask
                self.num_sat_out += sequence.awaits_mask

    def check_tenants(self, held):
        queues = self.scheduler._queues
        followers = [sequence for group in queues.followers.values() for sequence in group]
        listed = [sequence for tenant in queues.tenants.values() for sequence in tenant.running + tenant.waiting]
        assert Counter(listed + followers) == Counter(list(self.open)) == Counter([*queues.running, *queues.waiting])
        assert queues.tenants.keys() == {sequence.tenant for sequence in self.open}
        assert queues.num_waiting_tokens == sum(len(one.token_ids) - one.num_expected for one in queues.waiting)
        assert self.scheduler.num_pages_wanted >= len(queues.waiting)
        assert queues.waiting or self.scheduler.num_pages_wanted == 0
        for name, share in self.pool.shares.items():
            num_active = sum(len(block.pages) for block in set(held) if block.tenant == name)
            num_cached = sum(len(block.pages) for block in share.cached)
            assert (share.num_active, share.num_held) == (num_active, num_active + num_cached)
        assert all(block.tenant == one.tenant for one in queues.running for block in blocks_of(one.block_table))

    def check(self):
        assert all(sequence.status is SequenceStatus.WAITING for sequence in self.scheduler.waiting)
        for sequence in self.scheduler.running:
            assert sequence.status is (SequenceStatus.PULLING if sequence.missing else SequenceStatus.RUNNING)
        block_tables = [sequence.block_table for sequence in self.scheduler.running] + self.leases
        held = [block for block_table in block_tables for block in blocks_of(block_table)]
        self.check_tenants(held)
        assert all(block.refs == held.count(block) for block in held)
        active = [page for block in set(held) for page in block.pages]
        cached = [
            page for tree in self.pool.trees for block in tree.blocks.values() if not block.refs for page in block.pages
        ]
        assert sorted([*active, *cached, *self.pool._free]) == list(range(self.pool.num_pages))
        counts = self.pool.counts()
        assert (counts.active, counts.cached) == (len(active), len(cached))
        for hint, present in self.pool.take_hint_changes().items():
            (self.published.add if present else self.published.remove)(hint)
        assert self.published == set(self.pool.hints())

    def _true_block(self, chain: Chain, num_tokens, kind, index):
        """What a peer would send, computed in a roomy pool of its own."""
        pool = Pool(self.kinds, 200)
        runner, scheduler = ToyRunner(self.kinds, 200), Scheduler(pool, settings(step_tokens=100))
        sequence = new_sequence(pool, chain.token_ids[:num_tokens])
        scheduler.add(sequence)
        while sequence.block_table.num_computed < num_tokens:
            plan = scheduler.schedule()
            scheduler.record(plan, runner.run(plan.step))
        length = path_tokens(chain.path(index, num_tokens))
        return runner.read_block(kind, sequence.block_table.block(kind, index).pages, length)


@pytest.mark.parametrize("policy", ["max-utilization", "guaranteed-no-evict"])
@pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 60), marks=pytest.mark.slow)], ids=["few", "many"])
def test_blocks_are_conserved_and_never_misread_and_every_request_ends(kinds, policy, seeds):
    num_finished = num_preemptions = num_ahead = num_sat_out = 0
    for seed in seeds:
        world = World(kinds, policy, seed)
        for _ in range(250):
            world.disturb()
            world.step(during=world.disturb)
        for _ in range(2000):
            if not world.open and not world.leases:
                break
            world.release_lease()
            world.pull()
            world.give_masks()
            world.step()
        assert not world.open, seed
        assert world.pool.num_active == 0
        num_finished += world.num_finished
        num_preemptions += world.scheduler.num_preemptions
        num_ahead += world.num_ahead
        num_sat_out += world.num_sat_out
    assert num_finished > 10 * len(seeds)
    assert num_sat_out > len(seeds)
    assert num_ahead
    assert bool(num_preemptions) == (policy == "max-utilization")
