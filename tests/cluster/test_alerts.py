"""Each alert, on series that promtool makes up. `1x60` stays at 1 for 60 minutes, and `0+6x60` gains 6 in each."""

import json

import pytest
import yaml

from tests.cluster.chart import ALERTS
from tests.cluster.tools import manual_example, needs, run

pytestmark = [pytest.mark.slow, needs("promtool")]

HEALTHY = {
    "up": "1x120",
    'baton_ready_workers{phase="context"}': "1x120",
    'baton_ready_workers{phase="generation"}': "2x120",
    'baton_http_replies_total{status="200"}': "0+1000x120",
    'baton_http_replies_total{status="429"}': "0+1x120",
    'baton_http_replies_total{status="502"}': "0+1x120",
    'baton_first_token_seconds_bucket{le="5"}': "0+990x120",
    'baton_first_token_seconds_bucket{le="10"}': "0+1000x120",
    'baton_first_token_seconds_bucket{le="+Inf"}': "0+1000x120",
    "baton_prompt_tokens_total": "0+1000x120",
    "baton_cached_tokens_total": "0+900x120",
    "baton_failovers_total": "0x110 3x9",
    "baton_worker_preemptions_total": "0+1x120",
    "baton_worker_failed_pulls_total": "0+1x120",
    "baton_worker_signature_refusals_total": "0x117 1x2",
    "baton_worker_render_mismatches_total": "0x120",
}
CONTEXT, GENERATION = (f'baton_ready_workers{{phase="{phase}"}}' for phase in ("context", "generation"))
TROUBLES = {
    "BatonNoRouter": {CONTEXT: "1x100 stale", GENERATION: "1x100 stale"},
    "BatonNoWorker": {CONTEXT: "1x115 0x4", GENERATION: "1x115 0x4"},
    "BatonErrors": {'baton_http_replies_total{status="502"}': "0+20x120"},
    "BatonMemberDown": {"up": "1x100 0x19"},
    "BatonRoleLost": {CONTEXT: "1x100 0x19"},
    "BatonOverloaded": {'baton_http_replies_total{status="429"}': "0+20x120"},
    "BatonSlowFirstToken": {'baton_first_token_seconds_bucket{le="5"}': "0+900x120"},
    "BatonCacheMisses": {"baton_cached_tokens_total": "0+900x90 81000x29"},
    "BatonPreemptions": {"baton_worker_preemptions_total": "0+10x120"},
    "BatonFailovers": {"baton_failovers_total": "0+1x120"},
    "BatonFailedPulls": {"baton_worker_failed_pulls_total": "0+10x120"},
    "BatonSignatureRefusals": {"baton_worker_signature_refusals_total": "0+1x120"},
    "BatonRenderMismatch": {"baton_worker_render_mismatches_total": "0x117 1x2"},
}


def check_firing(folder, series, alerts):
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "120m",
                "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts],
            }
        ],
    }
    (folder / "test.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    assert "SUCCESS" in run("promtool", "test", "rules", folder / "test.yaml")


@pytest.mark.parametrize(
    "rule", yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"], ids=lambda rule: rule["alert"]
)
def test_each_trouble_fires_its_alert_and_no_other(rule, tmp_path):
    check_firing(tmp_path, HEALTHY | TROUBLES[rule["alert"]], [rule["alert"]])


@pytest.mark.parametrize("changes", [{}, {CONTEXT: "0x120"}, {'up{job="another"}': "0x120"}])
def test_blips_an_unsplit_fleet_and_other_jobs_fire_nothing(changes, tmp_path):
    check_firing(tmp_path, HEALTHY | changes, [])


def test_promtool_accepts_the_manual_s_configuration_with_the_rules(tmp_path):
    (tmp_path / "prometheus.yaml").write_text(manual_example("prometheus.yaml"))
    (tmp_path / "alerts.yaml").write_text(ALERTS.read_text())
    (tmp_path / "metrics-key").touch()
    assert f"{len(TROUBLES)} rules found" in run("promtool", "check", "config", tmp_path / "prometheus.yaml")
