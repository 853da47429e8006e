"""The queries of the dashboard, the alerts and the autoscaler, on a real Prometheus that scrapes a live fleet."""

import json
import math
import re
from contextlib import ExitStack
from urllib.parse import urlencode

import pytest

from tests.cluster.chart import ALERTS, EVERY_OPTION, container_of, render
from tests.cluster.tools import DEPLOY, fetch, needs, running
from tests.fleet import Fleet, eventually, free_port
from tests.fleets.calls import Call, complete, completion, prompt

pytestmark = [pytest.mark.slow, needs("helm", "prometheus")]

JOB = "default/baton"
KEY = {"x-api-key": "a-key"}
DASHBOARD = json.loads((DEPLOY / "monitoring" / "dashboard.json").read_text())
PANELS = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"] if panel["type"] != "row"}


class Prometheus:
    def __init__(self, fleet, objects):
        self.address = f"127.0.0.1:{free_port()}"
        self.fleet, self.objects = fleet, objects

    def ask(self, path, **parameters):
        return json.load(fetch(f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}"))["data"]

    def values(self, query, label="job"):
        query = query.replace("$job", JOB).replace("$__rate_interval", "5m")
        return {each["metric"].get(label): float(each["value"][1]) for each in self.ask("query", query=query)["result"]}

    def wait_for_scrapes(self):
        """Until every member has been scraped twice more."""
        scrapes = "sum_over_time(up[1h])"
        before = self.values(scrapes, "instance")

        def have_passed():
            counts = self.values(scrapes, "instance")
            return len(counts) == 3 and all(count >= before.get(name, 0) + 2 for name, count in counts.items())

        eventually(have_passed)

    def scrape_configs(self):
        """What the Prometheus Operator makes of the chart's PodMonitor, if the fleet's members are its pods."""
        members = {"router": self.fleet.router} | self.fleet.workers
        pods = [
            {
                "targets": [member.url.removeprefix("http://")],
                "labels": {
                    "__meta_kubernetes_pod_name": component,
                    "__meta_kubernetes_pod_container_name": container_of(self.objects, component)["name"],
                    "__meta_kubernetes_pod_label_app_kubernetes_io_component": component,
                },
            }
            for component, member in members.items()
        ]
        for number, endpoint in enumerate(self.objects["PodMonitor", "baton"]["spec"]["podMetricsEndpoints"]):
            steps = [
                {re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in step.items()}
                for step in endpoint["relabelings"]
            ]
            config = {"job_name": str(number), "static_configs": pods, "relabel_configs": steps}
            if "authorization" in endpoint:
                config["authorization"] = {"credentials": endpoint["authorization"]["credentials"]["key"]}
            yield config


@pytest.fixture(scope="module")
def prometheus(tiny_model, tmp_path_factory):
    """It has seen a 503, a prompt that was served twice, and a 429. One request runs, and others wait."""
    folder = tmp_path_factory.mktemp("prometheus")
    with Fleet(tiny_model, folder, simulate=True, step_ms=20, step_tokens=64) as fleet, ExitStack() as stack:
        fleet.redis.start()
        router = fleet.add_router(api_key=["a-key", "b-key"], admin_key="admin-key", metrics_key="metrics-key")
        eventually(lambda: router.request("/v1/completions", completion(prompt(9), 1), KEY)[0] == 503)
        fleet.add_worker("context", "context")
        fleet.add_worker("generation", "generation", max_running=1, max_waiting=3)
        prometheus = Prometheus(fleet, render(**EVERY_OPTION))
        config = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": list(prometheus.scrape_configs()),
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        flags = [f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data"]
        stack.enter_context(running(folder / "log", "prometheus", *flags, f"--web.listen-address={prometheus.address}"))
        fleet.wait()
        eventually(lambda: prometheus.values("up"))
        prometheus.wait_for_scrapes()

        assert [complete(router, prompt(3000), 20, KEY).cached > 0 for _ in range(2)] == [False, True]
        calls = (stack.enter_context(Call(router, prompt(9, seed), 4000, KEY)) for seed in range(1, 9))
        assert any(call.response.status == 429 for call in calls)
        prometheus.wait_for_scrapes()
        yield prometheus


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_the_dashboard_has_numbers_and_the_labels_of_its_legend(prometheus, title):
    for target in PANELS[title]:
        values = prometheus.values(target["expr"], "instance").values()
        assert values and all(map(math.isfinite, values)), target
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert None not in prometheus.values(target["expr"], label), target


def test_the_dashboard_agrees_with_the_fleet(prometheus):
    def panel(title, label):
        return prometheus.values(PANELS[title][0]["expr"], label)

    selector, label = re.fullmatch(r"label_values\((.*), (.*)\)", DASHBOARD["templating"]["list"][1]["query"]).groups()
    assert prometheus.ask(f"label/{label}/values", **{"match[]": selector}) == [JOB]
    assert panel("Ready workers", "phase") == {"context": 1, "generation": 1}
    assert panel("Prompt tokens that were cached", "source") == pytest.approx({"local": 0.5, "peer": 0}, abs=0.05)
    blocks = prometheus.fleet.status()["context"]["blocks"]
    assert panel("Cache filled", "instance")["context"] == pytest.approx(1 - blocks["free"] / blocks["total"])


def test_each_of_the_autoscaler_s_queries_is_one_number_that_load_raises(prometheus):
    for role in ("context", "generation"):
        for trigger in prometheus.objects["ScaledObject", f"baton-{role}"]["spec"]["triggers"]:
            query = trigger["metadata"]["query"]
            eventually(lambda query=query: prometheus.values(query)[None] > 0)
            assert len(prometheus.ask("query", query=query)["result"]) == 1


def test_every_alert_reads_series_that_exist(prometheus):
    (group,) = prometheus.ask("rules")["groups"]
    for rule in group["rules"]:
        assert rule["health"] == "ok"
        for selector in re.findall(r"baton_\w+(?:{[^}]*})?", rule["query"]):
            assert JOB in prometheus.values(selector), (rule["name"], selector)


def test_losing_the_workers_raises_alerts_that_name_them(prometheus):
    """It ends the fleet, so it comes last."""

    def summaries():
        alerts = prometheus.ask("alerts")["alerts"]
        return " ".join(f"{each['labels']['alertname']}: {each['annotations']['summary']}" for each in alerts)

    assert "BatonNoWorker" not in summaries()
    for worker in prometheus.fleet.workers.values():
        worker.kill()
    for expected in ("BatonNoWorker: Router router has", "BatonMemberDown: context cannot", "its generation workers"):
        eventually(lambda expected=expected: expected in summaries())
