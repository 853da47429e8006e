import asyncio
import subprocess
import sys

import psutil
import pytest

from benchmarks.harness.client import BenchmarkError
from benchmarks.harness.stand_in import write_stand_in
from benchmarks.neighbours import fleets
from benchmarks.neighbours.measure import measure
from benchmarks.neighbours.scenarios import SCENARIOS
from tests.deploy.environments import ROOT
from tests.templates import model_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmark caps and weighs memory as Linux does.")


@pytest.fixture
def checkpoint(tmp_path):
    return model_folder(tmp_path / "model", "<|im_start|>{{ messages }}<|im_end|>")


@pytest.mark.parametrize("name", SCENARIOS)
def test_each_scenario_can_be_made(name):
    assert callable(SCENARIOS[name].make(SCENARIOS[name].full_size // 100 + 1))


@pytest.mark.slow
def test_each_size_gets_a_line_with_its_outcome(checkpoint):
    names = ["one-word", "streamed-logprobs", "many-choices"]
    command = [sys.executable, "-m", "benchmarks.neighbours", *names, "--model", checkpoint.folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split(maxsplit=8) for line in done.stdout.splitlines()[1:]]
    assert [row[0] for row in rows] == [name for name in names for _ in range(2)]
    assert [row[1] for row in rows[2:]] == ["12", "128"] * 2
    assert [row[8].split()[2] for row in rows[:4]] == ["400", "400", "200", "200"]
    assert all(row[8].startswith("a newcomer is served") for row in rows[4:])


@pytest.mark.slow
async def test_an_innocent_stream_that_breaks_fails_the_run(checkpoint, tmp_path):
    class RouterKiller:
        def submit(self, play, name, size, fleet):
            psutil.Process(fleet.router_pids[0]).kill()
            return asyncio.ensure_future(asyncio.sleep(0, ("killed", 0, 0)))

    model = write_stand_in(checkpoint, tmp_path, max_position_embeddings=fleets.CONTEXT_TOKENS)
    async with fleets.running(model, fleets.Shape(), 0, subprocess.DEVNULL) as fleet:
        with pytest.raises(BenchmarkError):
            await measure("one-word", 1, fleet, RouterKiller())
