"""Only one model's weights answer under its name."""

import json
import signal

import pytest

from baton_deploy.client import operate
from baton_deploy.settings import StatusSettings
from tests import checkpoints
from tests.fleet import Fleet, eventually
from tests.fleets.calls import complete, completion, prompt

REAL = {"dtype": "float32", "kv_cache_tokens": 2048}


def answering(router):
    replies = [complete(router, prompt(9, seed), 2) for seed in range(8)]
    return {name for reply in replies for name in (reply.context, reply.generation)}


@pytest.mark.parametrize("flag", ["simulate", "random_weights"])
def test_a_worker_that_makes_noise_gets_no_traffic_beside_real_ones(tiny_model, tmp_path, flag):
    with Fleet(tiny_model, tmp_path, **REAL) as fleet:
        fleet.start(context=0, generation=0)
        fleet.add_worker("generation", name="noise", **{flag: True})
        fleet.wait()
        assert answering(fleet.router) == {"noise"}
        real = fleet.add_worker("generation", name="real")
        fleet.wait()
        assert answering(fleet.router) == {"real"}
        assert "--simulate" in fleet.status()["noise"]["excluded"]
        assert fleet.router.request("/admin/drain", {"name": "real"})[0] == 409

        real.signal(signal.SIGTERM)
        eventually(lambda: list(fleet.status()) == ["noise"])
        assert fleet.router.request("/v1/completions", completion(prompt(9), 1))[0] == 503


def test_another_fine_tune_serves_only_as_a_version_of_the_model(tiny_model, tmp_path, capsys):
    other_model = checkpoints.build("llama", tmp_path / "other", seed=1)
    with Fleet(tiny_model, tmp_path, **REAL) as fleet:
        fleet.start(context=0)
        fleet.add_worker("generation", name="other", model=other_model)
        fleet.wait()
        assert answering(fleet.router) == {"generation-1"}
        weights, other_weights = (fleet.status()[name]["weights"] for name in ("generation-1", "other"))
        assert weights in fleet.workers["generation-1"].log
        assert f"--version-of {weights}" in fleet.router.log
        line = eventually(lambda: [line for line in fleet.router.log.splitlines() if " request {" in line])[0]
        assert json.loads(line[line.index("{") :])["weights"] == weights
        operate.status(StatusSettings(url=fleet.url))
        assert f"other gets no traffic. Its weights are {other_weights}" in capsys.readouterr().out

        # The model keeps its place when its workers are replaced, and a new router agrees.
        fleet.add_worker("generation", name="successor")
        fleet.wait()
        eventually(lambda: len({fleet.status()[name]["since"] for name in ("generation-1", "successor")}) == 1)
        fleet.workers.pop("generation-1").signal(signal.SIGTERM)
        eventually(lambda: "generation-1" not in fleet.status())
        fleet.add_router()
        fleet.wait()
        assert [answering(router) for router in fleet.routers] == [{"successor"}] * 2

        fleet.add_worker("generation", name="version", model=other_model, version_of=weights)
        fleet.wait()
        assert [worker["excluded"] for worker in fleet.status().values()] == [None] * 3
        assert {"successor"} < answering(fleet.router)
