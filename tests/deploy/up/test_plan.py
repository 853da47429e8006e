from baton_deploy.cli.flags import make_settings
from baton_deploy.settings import UpSettings
from baton_deploy.up.plan import Gpus, plan_fleet


def plan_of(gpus=None, **values):
    return plan_fleet(make_settings(UpSettings, values), {"model": "m", **values}, gpus)


def places(num_gpus, weight_bytes=16, **values):
    plan = plan_of(Gpus([80] * num_gpus, weight_bytes), **values)
    return [(each.role, each.device, each.device_sharers) for each in plan.workers.values()], plan.spare_devices


def test_each_worker_gets_its_own_gpus_while_they_last():
    assert places(3) == ([("context", "cuda:0", 1), ("generation", "cuda:1", 1)], ["cuda:2"])
    assert places(5, tensor_parallel=2) == ([("context", "cuda:0", 1), ("generation", "cuda:2", 1)], [])
    assert places(2, context=2)[0] == [("context", "cuda:0", 2), ("context", "cuda:1", 1), ("generation", "cuda:0", 2)]
    assert places(4, device="cuda:3") == ([("context", "cuda:3", 2), ("generation", "cuda:3", 2)], [])


def test_a_model_that_does_not_fit_twice_is_served_unsplit_unless_the_split_was_asked_for(caplog):
    assert len(places(1, 50, context=1)[0]) == len(places(2, 50)[0]) == len(places(2, 50, tensor_parallel=2)[0]) == 2
    assert not caplog.text
    assert places(1, 50)[0] == [("generation", "cuda:0", 1)]
    assert "unsplit" in caplog.text


def test_workers_divide_the_device_between_them():
    workers = plan_of(context=2, generation=1, dtype="float32").workers
    assert {name: (each.role, each.device_sharers, each.dtype) for name, each in workers.items()} == {
        "context-1": ("context", 3, "float32"),
        "context-2": ("context", 3, "float32"),
        "generation-1": ("generation", 3, "float32"),
    }
    assert plan_of(context=0).workers["generation-1"].device_sharers == 1
    assert plan_of(device_sharers=5).workers["generation-1"].device_sharers == 5


def test_the_public_address_is_the_routers_alone():
    plan = plan_of(host="0.0.0.0", port=9000, tls_cert="public.pem")
    assert (plan.router.host, plan.router.port, plan.router.tls_cert) == ("0.0.0.0", 9000, "public.pem")
    assert {(each.host, each.port, each.tls_cert) for each in plan.workers.values()} == {("127.0.0.1", 0, None)}


def test_advertised_workers_listen_on_the_host():
    workers = plan_of(host="0.0.0.0", advertise="box").workers.values()
    assert {(each.host, each.advertise) for each in workers} == {("0.0.0.0", "box")}


def test_fleets_on_one_redis_name_their_workers_apart():
    first, second = (plan_of(redis="redis://shared").workers for _ in range(2))
    assert first.keys().isdisjoint(second)
    assert list(plan_of(name="left", context=0).workers) == ["left-generation-1"]


def test_an_admin_key_is_made_only_for_a_router_that_needs_one():
    assert plan_of().router.admin_key is None
    assert len(plan_of(api_key=("k",)).router.admin_key) >= 32
    assert plan_of(api_keys_file="keys").router.admin_key
    assert plan_of(allow_keyless=True).router.admin_key and plan_of(metrics_key="k").router.admin_key
    assert plan_of(api_key=("k",), admin_key="mine").router.admin_key == "mine"
