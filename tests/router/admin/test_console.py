import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.fleet import PATIENCE_SECONDS

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;"

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        page, crashes, lines = playwright.chromium.launch(executable_path=chromium).new_page(), [], []
        page.on("pageerror", lambda error: crashes.append(error.message))
        page.on("console", lambda line: lines.append((line.type, line.text)))
        yield page
    # A breach of the policy is logged as an error. So is each refused request, which the tests cause on purpose.
    assert crashes + [text for kind, text in lines if kind == "error" and "Failed to load resource" not in text] == []


def say(page, text):
    """Gives the turn that this starts."""
    turn = page.locator("article").nth(page.locator("article").count())
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return turn


def test_the_page_and_all_that_it_loads_come_from_the_router_under_a_strict_policy(simulated_fleet):
    status, headers, html = simulated_fleet.router.request("/")
    assert status == 200 and headers["Content-Type"].startswith("text/html")
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    paths = re.findall(r'(?:src|href)="(.*?)"', html)
    for path in paths:
        status, _, text = simulated_fleet.router.request(f"/{path}")
        assert status == 200, path
        paths += {f"console/{name}" for name in re.findall(r'from "\./(.*?)"', text)}.difference(paths)
    assert "console/metrics.js" in paths
    assert simulated_fleet.router.request("/console/__init__.py")[0] == 404


@pytest.mark.slow
def test_the_console_watches_and_chats_with_a_router_that_has_keys(fleet, page):
    fleet.start(api_key="tenant-key", admin_key="admin-key")
    page.goto(fleet.url)
    expect(page.locator("#workers-problem")).to_contain_text("--admin-key")
    expect(say(page, "Hello").locator(".problem")).to_contain_text("Send a valid API key")

    page.get_by_label("API key").fill("tenant-key")
    page.get_by_label("Admin key").fill("admin-key")
    page.get_by_label("Max tokens").fill("20")
    expect(page.locator("#workers .name")).to_have_text(["context-1", "generation-1"])
    expect(page.locator("#metrics-problem")).to_be_hidden()

    turn = say(page, MARKUP)
    expect(turn.locator(".reuse")).to_contain_text("reused 0 of")
    assert turn.locator(".question").text_content() == MARKUP
    assert turn.locator(".route").text_content() == "context-1 → generation-1"
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    with page.expect_request("**/chat/completions") as sent:
        expect(say(page, "And then?").locator(".reuse")).to_contain_text(re.compile(r"reused [1-9]\d* of"))
    said = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert said == [MARKUP, turn.locator(".answer").text_content(), "And then?"]
    for plot in page.locator(".plot").all():
        expect(plot.locator("path.first")).to_have_attribute("d", re.compile(r"^M[\d.]+,[\d.]+"))
    expect(page.locator("#workers .cached").last).not_to_have_attribute("style", "width: 0%;")
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0 and not page.context.cookies()

    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.get_by_label("Max tokens").fill("3000")
    turn = say(page, "Go on")
    expect(turn.locator(".answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(turn.locator(".timing")).to_have_text("Stopped")

    # No small model writes markup on demand, so this one reply is scripted. It also ends too early.
    chunk = {"choices": [{"delta": {"content": MARKUP, "reasoning_content": MARKUP}}]}
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n"))
    turn = say(page, "Write markup")
    expect(turn.locator(".problem")).to_have_text("The answer was cut off.")
    expect(turn.locator(".reasoning, .answer")).to_have_text([MARKUP, MARKUP])
    assert page.locator("#turns img, #turns b").count() == 0

    fleet.router.kill()
    expect(page.locator("#workers-problem")).to_have_text("The router does not answer.")


@pytest.mark.slow
def test_rates_and_quantiles_are_those_of_the_counters(simulated_fleet, page):
    def reading(output, local, peer, *buckets):
        lines = [f"baton_output_tokens_total {output}", f"baton_prompt_tokens_total {4 * local}"]
        lines += [f'baton_cached_tokens_total{{source="{name}"}} {n}' for name, n in (("a", local), ("b", peer))]
        pairs = zip(("0.1", "0.5", "+Inf"), buckets, strict=True)
        return "\n".join(lines + [f'baton_first_token_seconds_bucket{{le="{bound}"}} {n}' for bound, n in pairs])

    page.goto(simulated_fleet.url)
    figures = page.evaluate(
        """async ([before, after]) => {
            const { between, parse } = await import("/console/metrics.js");
            return between(parse(before, 10), parse(after, 12));
        }""",
        [reading("1e+06", 10, 0, 5, 5, 5), reading("1.0001e+06", 110, 200, 7, 13, 15)],
    )
    assert figures == pytest.approx(
        {"outputRate": 50, "promptRate": 200, "computedRate": 50, "hitRate": 0.75, "median": 0.3, "slow": 0.5}
    )
