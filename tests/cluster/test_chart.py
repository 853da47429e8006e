import pytest
import yaml

from baton_deploy.cli import main as cli
from tests.cluster.chart import CHART, EVERY_OPTION, as_arguments, container_of, pod_of, render
from tests.cluster.tools import manual_example, needs, run

pytestmark = [pytest.mark.slow, needs("helm")]

MEMBERS = {"router", "context", "generation"}


def selected(objects, selector):
    """The components whose pods a label selector picks."""
    wanted = {key: [value] for key, value in selector["matchLabels"].items()}
    wanted |= {each["key"]: each["values"] for each in selector.get("matchExpressions", ())}
    return {
        component
        for component in (*MEMBERS, "redis")
        if all(pod_of(objects, component)["metadata"]["labels"].get(key) in values for key, values in wanted.items())
    }


def variables_of(objects, component):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container_of(objects, component)["env"]}


@pytest.mark.parametrize("values", [{}, EVERY_OPTION])
def test_the_chart_passes_lint(values):
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, *as_arguments(values))


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"model": ""}, "Set model"),
        ({"generation": {"replica": 2}}, "replica"),
        ({"autoscaling": {"cacheUse": 70}}, "cacheUse"),
        ({"worker": {"flags": ["--port=9000"]}}, "looks after --port"),
        ({"router": {"flags": ["--api-key", "in-plain-sight"]}}, "looks after --api-key"),
        ({"autoscaling": EVERY_OPTION["autoscaling"]}, "monitoring.enabled"),
        (EVERY_OPTION | {"context": {"replicas": 9}}, "maxReplicas"),
    ],
)
def test_values_that_cannot_work_are_refused(values, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        render(**values)


@pytest.mark.parametrize("values", [EVERY_OPTION, yaml.safe_load(manual_example("my-values.yaml"))])
def test_every_rendered_flag_and_variable_is_one_that_baton_reads(values):
    objects = render(**values)
    for component in MEMBERS:
        command, _ = cli.parse(container_of(objects, component)["args"], {"BATON_MODEL": "a/b"})
        known = {flag.variable for flag in command.flags} | {"BATON_SECRET", "BATON_ACCEPTED_SECRET"}
        assert {name for name in variables_of(objects, component) if name.startswith("BATON_")} <= known


def test_a_role_overrides_the_values_for_both_and_adds_to_their_flags():
    objects = render(
        flags=["--revision=main"],
        worker={"flags": ["--dtype=float32"], "replicas": 3, "gpus": 2},
        context={"flags": ["--step-tokens=8192"], "gpus": 0, "replicas": 0},
    )
    context, generation = container_of(objects, "context"), container_of(objects, "generation")
    assert generation["args"] == ["worker", "--role=generation", "--revision=main", "--dtype=float32"]
    assert context["args"] == ["worker", "--role=context", "--revision=main", "--dtype=float32", "--step-tokens=8192"]
    assert generation["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert variables_of(objects, "generation")["BATON_TENSOR_PARALLEL"] == "2"
    assert variables_of(objects, "generation")["BATON_DEVICE"] == "cuda"
    assert "limits" not in context["resources"] and "BATON_DEVICE" not in variables_of(objects, "context")
    assert [objects["Deployment", f"baton-{role}"]["spec"]["replicas"] for role in ("context", "generation")] == [0, 3]


def test_a_pod_is_not_killed_before_its_drain_is_over():
    objects = render(drainSeconds=600, router={"preStopSeconds": 20})
    assert container_of(objects, "router")["lifecycle"] == {"preStop": {"sleep": {"seconds": 20}}}
    for component, pause in (("router", 20), ("context", 0), ("generation", 0)):
        assert variables_of(objects, component)["BATON_DRAIN_SECONDS"] == "600"
        assert pod_of(objects, component)["spec"]["terminationGracePeriodSeconds"] > 600 + pause
        assert pod_of(objects, component)["spec"]["enableServiceLinks"] is False
        budget = objects["PodDisruptionBudget", f"baton-{component}"]["spec"]
        assert selected(objects, budget["selector"]) == {component}


def test_only_members_and_the_scraper_may_reach_the_relay_and_only_members_redis():
    objects = render(**EVERY_OPTION)
    for name, guarded, num_scrapers in (("relay", {"context", "generation"}, 1), ("redis", {"redis"}, 0)):
        policy = objects["NetworkPolicy", f"baton-{name}"]["spec"]
        assert selected(objects, policy["podSelector"]) == guarded
        (rule,) = policy["ingress"]
        members, *scrapers = rule["from"]
        assert selected(objects, members.pop("podSelector")) == MEMBERS and not members
        assert len(scrapers) == num_scrapers
        assert rule["ports"] == [{"port": container_of(objects, min(guarded))["ports"][0]["containerPort"]}]


def test_the_ingress_serves_the_apis_and_nothing_else():
    assert ("Ingress", "baton-router") not in render()
    (rule,) = render(**EVERY_OPTION)["Ingress", "baton-router"]["spec"]["rules"]
    assert [each["path"] for each in rule["http"]["paths"]] == ["/v1", "/tokenize", "/detokenize"]


def test_your_own_redis_and_secret_replace_the_chart_s():
    objects = render(existingSecret="mine", redis={"urlSecret": "store"}, huggingFaceSecret="hub")
    assert not [name for kind, name in objects if kind == "Secret" or "redis" in name]
    for component in MEMBERS:
        variables = variables_of(objects, component)
        assert variables["BATON_REDIS"] == {"secretKeyRef": {"name": "store", "key": "url"}}
        assert variables["BATON_SECRET"] == {"secretKeyRef": {"name": "mine", "key": "secret"}}
        assert variables["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}


def test_the_autoscaler_owns_the_count_of_each_role_that_has_workers():
    objects = render(**EVERY_OPTION, context={"replicas": 0}, generation={"replicas": 2, "maxReplicas": 5})
    scaler = objects["ScaledObject", "baton-generation"]["spec"]
    assert (scaler["minReplicaCount"], scaler["maxReplicaCount"]) == (2, 5)
    assert "replicas" not in objects["Deployment", scaler["scaleTargetRef"]["name"]]["spec"]
    assert ("ScaledObject", "baton-context") not in objects
    assert objects["Deployment", "baton-context"]["spec"]["replicas"] == 0


def test_a_role_s_pods_can_have_a_runtime_class():
    objects = render(worker={"runtimeClassName": "nvidia"}, context={"runtimeClassName": ""})
    classes = {component: pod_of(objects, component)["spec"].get("runtimeClassName") for component in MEMBERS}
    assert classes == {"router": None, "context": None, "generation": "nvidia"}


def test_prometheus_gets_the_key_that_opens_only_the_metrics():
    objects = render(**EVERY_OPTION)
    routers, _ = objects["PodMonitor", "baton"]["spec"]["podMetricsEndpoints"]
    key = {"name": "baton", "key": "metrics-key"}
    assert routers["authorization"]["credentials"] == key and key["key"] in objects["Secret", "baton"]["data"]
    assert variables_of(objects, "router")["BATON_METRICS_KEY"] == {"secretKeyRef": key | {"optional": True}}
