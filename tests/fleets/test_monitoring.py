"""What operators see of a request: its log lines and the metrics."""

import json
import re
from pathlib import Path

from tests.fleet import eventually
from tests.fleets.calls import complete, prompt

STAGES = ("render", "queue", "context", "transfer", "generation")


def line_of(member, request_id):
    lines = (
        line.partition(" request ")[2]
        for line in eventually(lambda: request_id in member.log and member.log).splitlines()
    )
    (fields,) = (json.loads(line) for line in lines if request_id in line)
    return fields


def test_each_member_logs_one_line_that_tells_how_far_the_prefix_matched(fleet):
    context, generation = fleet.start().workers.values()
    history = prompt(160) + complete(fleet.router, prompt(160), 81).tokens + prompt(9)
    reply = complete(fleet.router, history, 20, {"x-request-id": 'mine "quoted"'})

    line = line_of(fleet.router, reply.id)
    assert line["caller_id"] == 'mine "quoted"'
    assert (line["status"], line["prompt_tokens"], line["output_tokens"]) == (200, 250, 20)
    assert (line["cached_tokens"], line["peer_tokens"]) == (240, 80)
    assert line["placement"].items() >= {"mode": "split", "matched_there": 160, "fetch_from": "generation-1"}.items()
    assert all(line[f"{stage}_ms"] >= 0 for stage in STAGES)
    for worker, phase, num_tokens in ((context, "context", 1), (generation, "generation", 19)):
        expected = {"caller_id": line["caller_id"], "phase": phase, "output_tokens": num_tokens}
        assert line_of(worker, reply.id).items() >= expected.items()

    assert [fleet.router.metric("baton_cached_tokens_total", source=source) for source in ("local", "peer")] == [
        160,
        80,
    ]
    assert [fleet.router.metric("baton_stage_seconds_count", stage=stage) for stage in STAGES] == [2] * 5
    assert fleet.router.metric("baton_token_gap_seconds_count") == 10 + 3


def test_a_guard_refusal_is_counted_and_logged_without_its_text(simulated_fleet):
    router = simulated_fleet.router
    before = router.metric("baton_guard_refusals_total")
    chat = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"walrus": 1}}
    _, headers, _ = router.request("/v1/chat/completions", chat)
    assert line_of(router, headers["x-request-id"])["status"] == 400
    assert router.metric("baton_guard_refusals_total") == before + 1
    assert "walrus" not in router.log


def test_the_page_lists_every_metric(simulated_fleet):
    exported = "".join(
        member.request("/metrics")[2] for member in (simulated_fleet.router, *simulated_fleet.workers.values())
    )
    names = {name for name in re.findall(r"# TYPE (baton_\w+)", exported) if not name.endswith("_created")}
    page = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    assert set(re.findall(r"`(baton_\w+)`", page)) == names
