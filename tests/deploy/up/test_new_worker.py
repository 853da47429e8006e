import pytest
from msgspec.structs import replace

from baton_deploy.up.new_worker import next_worker
from baton_deploy.up.plan import FleetPlan
from baton_router.settings import RouterSettings
from baton_shared.errors import StartupError
from baton_worker.settings import HOST_CACHE_SHARE, WorkerSettings


def plan_of(*devices, prefix="", **settings):
    names = [f"{prefix}generation-{number}" for number in range(1, len(devices) + 1)]
    workers = [
        WorkerSettings(model="m", name=name, device=device, **settings)
        for name, device in zip(names, devices, strict=True)
    ]
    return FleetPlan(RouterSettings(model="m"), dict(zip(names, workers, strict=True)))


def after_adding(plan, count, role="generation"):
    live = dict(plan.workers)
    for _ in range(count):
        live.update([next_worker(plan, role, live)])
    return live


def test_a_new_worker_is_like_the_first_and_has_the_lowest_free_number():
    plan = plan_of("cpu", "cpu", prefix="generation-a-", dtype="float32", device_sharers=2)
    first, second = plan.workers.values()
    assert next_worker(plan, "generation", {second.name: second}) == (first.name, first)
    assert after_adding(plan, 1, "context")["generation-a-context-1"] == replace(
        first, role="context", name="generation-a-context-1"
    )


@pytest.mark.parametrize(("device", "settings"), [("cuda", {}), ("cpu", {"memory_fraction": 0.8})])
def test_memory_is_never_promised_twice(device, settings):
    plan = plan_of(device, device, device_sharers=3, **settings)
    assert len(after_adding(plan, 1)) == 3
    with pytest.raises(StartupError, match=r"no memory for another worker.*--device-sharers 4"):
        after_adding(plan, 2)


def test_a_host_takes_any_number_of_workers_and_their_default_caches_never_overfill_it():
    workers = after_adding(plan_of("cpu", "cpu", device_sharers=2), 30).values()
    shares = [HOST_CACHE_SHARE / worker.device_sharers for worker in workers]
    assert len(shares) == 32 and sum(shares) <= 1
    assert shares[5] > 0.05


@pytest.mark.parametrize("settings", [{"kv_cache_tokens": 4096}, {"simulate": True}])
def test_workers_that_take_no_share_are_not_counted(settings):
    assert len(after_adding(plan_of("cuda", **settings), 5)) == 6


def test_new_workers_go_to_the_gpu_with_the_most_room():
    live = after_adding(plan_of("cuda:0", "cuda:0", "cuda:1", device_sharers=3), 3)
    assert [each.device for each in live.values()][3:] == ["cuda:1", "cuda:0", "cuda:1"]


def test_an_idle_gpu_is_used_before_any_refusal():
    plan = replace(plan_of("cuda:0"), spare_devices=["cuda:1"])
    assert after_adding(plan, 1)["generation-2"].device == "cuda:1"
    with pytest.raises(StartupError, match="no memory for another worker"):
        after_adding(plan, 2)
