"""Requests keep their answers while the fleet is knocked about. Everything is bounded and seeded."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import greedy
from tests.fleet import Fleet, RedisServer, eventually
from tests.fleets.calls import Call, complete, prompt
from tests.hosts import Hosts, can_make_namespaces


class Chaos:
    """One fault at a time, each healed before the next. A request can meet two, which it must survive."""

    def __init__(self, fleet, seed):
        self.fleet = fleet
        self.random = random.Random(seed)
        self.num_faults = 0
        self.is_over = threading.Event()

    def run(self, faults):
        while not self.is_over.is_set():
            for fault in self.random.sample(faults, len(faults)):
                if self.is_over.wait(self.random.uniform(0.2, 0.6)):
                    return
                getattr(self, fault)()
                self.num_faults += 1

    def kill(self):
        self._replace(signal.SIGKILL)

    def drain(self):
        self._replace(signal.SIGTERM)

    def freeze(self):
        worker = self.fleet.workers[self.random.choice(sorted(self.fleet.workers))]
        worker.signal(signal.SIGSTOP)
        eventually(lambda: worker.name not in self.fleet.status())
        worker.signal(signal.SIGCONT)
        self.fleet.wait()

    def restart_redis(self):
        self.fleet.redis.kill()
        time.sleep(self.random.random())
        self.fleet.redis.start()

    def _replace(self, number):
        worker = self.fleet.workers.pop(self.random.choice(sorted(self.fleet.workers)))
        worker.signal(number)
        self.fleet.add_worker(worker.name.partition("-")[0])
        eventually(lambda: worker.exit_code is not None)
        self.fleet.wait()


@pytest.mark.parametrize("num_requests", [150, pytest.param(5000, marks=[pytest.mark.slow, pytest.mark.timeout(1500)])])
def test_no_answer_fails_or_changes_and_no_block_leaks(tiny_model, tmp_path, num_requests):
    draw = random.Random(num_requests)
    systems = [prompt(draw.randint(1, 200), seed) for seed in range(6)]
    prompts = [draw.choice(systems) + prompt(draw.randint(1, 120), seed) for seed in range(40)]
    expected = [greedy(tiny_model, token_ids, 24) for token_ids in prompts]

    with Fleet(tiny_model, tmp_path, dtype="float32", kv_cache_tokens=1500, block_size=16) as fleet:
        fleet.start(context=2, generation=2)
        sampled = [complete(fleet.router, token_ids, 24, temperature=1, seed=1).tokens for token_ids in prompts]
        chaos = Chaos(fleet, num_requests)

        def is_right(number):
            draw = random.Random(number)
            index, length, temperature = draw.randrange(len(prompts)), draw.randint(1, 24), draw.randint(0, 1)
            with Call(fleet.router, prompts[index], length, temperature=temperature, seed=1) as call:
                return call.read() == (sampled if temperature else expected)[index][:length]

        faults = ["kill", "drain", "freeze", "restart_redis"]
        with ThreadPoolExecutor(9) as threads:
            havoc = threads.submit(chaos.run, faults)
            try:
                wrong, first = [], 0
                while (first < num_requests or chaos.num_faults < len(faults)) and not havoc.done():
                    numbers = range(first, first := first + 50)
                    wrong += [
                        number for number, ok in zip(numbers, threads.map(is_right, numbers), strict=True) if not ok
                    ]
            finally:
                chaos.is_over.set()
            havoc.result()
        print(f"{first} requests, {chaos.num_faults} faults, {fleet.router.metric('baton_failovers_total')} failovers")
        assert wrong == []
        fleet.wait_until_idle()


@pytest.mark.slow
@pytest.mark.skipif(not can_make_namespaces(), reason="needs root and iproute2")
def test_hosts_that_are_cut_off_lose_no_stream(tiny_model, tmp_path):
    names = ["redis", "router", "context-1", "generation-1", "generation-2"]
    with Hosts(names) as hosts, Fleet(tiny_model, tmp_path, simulate=True, step_ms=5) as fleet, hosts.entered("router"):
        fleet.redis = RedisServer(tmp_path, hosts.addresses["redis"], hosts.prefix("redis"))
        fleet.redis.start()
        fleet.add_router(prefix=hosts.prefix("router"))
        for name in names[2:]:
            fleet.add_worker(name.partition("-")[0], name, prefix=hosts.prefix(name), host="0.0.0.0")
        fleet.wait()
        tokens = complete(fleet.router, prompt(300), 600).tokens

        hosts.connect("redis", False)
        with Call(fleet.router, prompt(300), 600) as call:
            call.read(5)
            hosts.connect(call.generation, False)
            assert call.read() == tokens
        hosts.connect("context-1", False)
        assert complete(fleet.router, prompt(300), 600).tokens == tokens

        for name in names:
            hosts.connect(name, True)
        fleet.wait()
        assert complete(fleet.router, prompt(300, 1), 5).context == "context-1"
        fleet.wait_until_idle()
