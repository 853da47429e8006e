import json
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.fleet import PATIENCE_SECONDS
from tests.fleets.calls import Call, prompt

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


def script_reply(page, **delta):
    """For text that no small model writes on demand. The reply ends too early."""
    chunk = {"choices": [{"delta": delta}]}
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n"))


def output_rate(page):
    return page.locator(".plot", has_text="Output").locator("strong")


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
    say(page, "Hello")
    expect(page.locator("#chat-problem")).to_contain_text("The “API key” field is empty.")

    page.get_by_label("API key").fill("tenant-key")
    page.get_by_label("Admin key").fill("admin-key")
    page.get_by_label("Max tokens").fill("20")
    expect(page.locator("#workers .name")).to_have_text(["context-1", "generation-1"])
    expect(page.locator("#metrics-problem")).to_be_hidden()

    turn = say(page, MARKUP)
    expect(turn.locator(".reuse")).to_contain_text("reused 0 of")
    assert turn.locator(".question").text_content() == MARKUP
    assert turn.locator(".route").text_content() == "began on context-1 → generation-1"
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

    script_reply(page, content=MARKUP, reasoning_content=MARKUP)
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


@pytest.mark.slow
def test_tokens_that_arrive_together_are_laid_out_together(simulated_fleet, page):
    page.route("**/chat/completions", lambda route: route.fulfill(response=route.fetch(timeout=0)))
    page.goto(simulated_fleet.url)
    browser = page.context.new_cdp_session(page)
    browser.send("Performance.enable")
    page.get_by_label("Max tokens").fill("3000")
    with page.expect_response("**/chat/completions") as reply:
        turn = say(page, "Go on")
    expect(turn.locator(".timing")).to_contain_text("all 3,000 in")
    counts = {each["name"]: each["value"] for each in browser.send("Performance.getMetrics")["metrics"]}
    assert counts["LayoutCount"] < 300
    chunks = [json.loads(data) for data in re.findall(r"(?m)^data: ({.*)", reply.value.text())]
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    assert turn.locator(".answer").text_content() == text
    assert page.locator("#turns").evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") < 2


@pytest.mark.slow
def test_the_rate_shows_in_the_middle_of_a_stream_and_goes_with_the_router(fleet, page):
    fleet.start(context=0, generation=0, served_model_name="old-name")
    fleet.add_worker("generation", step_ms=100)
    fleet.wait()
    page.goto(fleet.url)
    expect(page.locator("#model")).to_have_text("old-name")
    expect(output_rate(page)).to_have_text("0")
    with Call(fleet.router, prompt(9), 4000, model="old-name"):
        expect(output_rate(page)).to_have_text(re.compile(r"^[1-9]"))
        expect(page.locator("#workers .load")).to_have_text("1 running, 0 waiting")
        fleet.router.kill()
    expect(page.locator("#metrics-problem")).to_have_text("The router does not answer.")
    expect(page.locator(".plot strong")).to_have_text(["\N{EN DASH}"] * 4)
    expect(page.locator("#workers li")).to_have_count(0)
    expect(page.locator("#model")).to_be_empty()

    fleet.add_router(served_model_name="new-name", port=fleet.url.rpartition(":")[2])
    expect(page.locator("#model")).to_have_text("new-name")
    expect(output_rate(page)).to_have_text("0")


@pytest.mark.slow
def test_an_answer_says_that_its_worker_has_left(fleet, page):
    fleet.start(generation=0)
    worker = fleet.add_worker("generation", "doomed", step_ms=100)
    fleet.wait()
    page.goto(fleet.url)
    page.get_by_label("Max tokens").fill("3000")
    turn = say(page, "Hello")
    expect(turn.locator(".route")).to_contain_text("doomed")
    worker.signal(signal.SIGKILL)
    expect(page.locator("#workers .name")).to_have_text(["context-1"])
    expect(turn.locator(".route")).to_contain_text("doomed (gone)")


@pytest.mark.slow
def test_a_worker_shows_its_weights_and_why_it_gets_no_traffic(fleet, page):
    fleet.start(context=0)
    fleet.add_worker("generation", "real", simulate=False, kv_cache_tokens=4096)
    fleet.wait()
    page.goto(fleet.url)
    workers = fleet.status()
    expect(page.locator("#workers .state")).to_have_text(["unused", "ready"])
    expect(page.locator("#workers .excluded").first).to_contain_text(workers["generation-1"]["excluded"])
    expect(page.locator("#workers .weights").last).to_contain_text(workers["real"]["weights"])


@pytest.mark.slow
def test_a_key_s_problem_names_its_field_and_stops_only_what_needs_that_key(fleet, page):
    fleet.start(context=0, api_key="tenant-key", admin_key="admin-key")
    page.goto(fleet.url)
    page.get_by_label("API key").fill("tenant-key")
    for key, problem in (("wrong", "refused the “Admin key” field"), ("“admin-key”", "“Admin key” field has “")):
        page.get_by_label("Admin key").fill(key)
        expect(page.locator("#workers-problem")).to_contain_text(problem)
        expect(page.locator("#metrics-problem")).to_be_hidden()
        expect(output_rate(page)).to_have_text("0")
    expect(page.locator("header label")).to_have_text(["API key", "Admin key"])  # which filled fields must still show
    for key, problem in (("wrong", "refused the “API key” field"), ("“tenant-key”", "“API key” field has “")):
        page.get_by_label("API key").fill(key)
        say(page, "Hello")
        expect(page.locator("#chat-problem")).to_contain_text(problem)


@pytest.mark.slow
def test_with_several_tenants_the_plots_ask_for_the_admin_key(fleet, page):
    fleet.start(context=0, generation=0, api_key=["one", "two"], admin_key="admin-key", metrics_key="metrics-key")
    page.goto(fleet.url)
    page.get_by_label("API key").fill("one")
    expect(page.locator("#metrics-problem")).to_contain_text("The “Admin key” field is empty.")
    for key in ("admin-key", "metrics-key"):
        page.get_by_label("Admin key").fill("wrong")
        expect(page.locator("#metrics-problem")).to_contain_text("refused the “Admin key” field")
        page.get_by_label("Admin key").fill(key)
        expect(output_rate(page)).to_have_text("0")


@pytest.mark.slow
def test_a_double_click_sends_once_and_an_answer_shows_its_wait_and_its_limit(simulated_fleet, page):
    held = []
    page.route("**/chat/completions", lambda route: held.append(route))
    page.goto(simulated_fleet.url)
    page.get_by_label("Max tokens").fill("5")
    page.get_by_label("Message").fill("Hello")
    with page.expect_request("**/chat/completions"):
        page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".timing")).to_have_text(re.compile(r"Waiting for the first token: [1-9]\d* s"))
    (route,) = held
    route.continue_()
    expect(page.locator(".timing")).to_contain_text("all 5 in")
    expect(page.locator(".limit")).to_have_text("cut off by “Max tokens”")
    expect(page.get_by_label("Message")).to_be_empty()


@pytest.mark.slow
def test_a_message_that_gets_no_answer_stays_in_the_box(simulated_fleet, page):
    page.goto(simulated_fleet.url)
    page.context.set_offline(True)
    say(page, "Hello")
    expect(page.locator("#chat")).to_contain_text("The router does not answer.")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    page.context.set_offline(False)
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".answer")).not_to_be_empty()
    expect(page.locator(".question")).to_have_text(["Hello"])
    expect(page.locator("#chat-problem")).to_be_hidden()


@pytest.mark.slow
def test_the_focus_stays_through_send_and_stop_by_keyboard(simulated_fleet, page):
    page.route("**/chat/completions", lambda route: None)
    page.goto(simulated_fleet.url)
    page.get_by_label("Message").fill("Hello")
    page.get_by_role("button", name="Send").press("Enter")
    expect(page.get_by_role("button", name="Stop")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Send")).to_be_focused()


@pytest.mark.slow
def test_hebrew_reads_from_the_right_around_a_latin_word(simulated_fleet, page):
    text = "שלום Baton עולם"
    script_reply(page, content=text, reasoning_content=text)
    page.goto(simulated_fleet.url)
    turn = say(page, text)
    left_edges = """part => [0, 5, 11].map((start) => {
        const letter = new Range();
        letter.setStart(part.firstChild, start);
        letter.setEnd(part.firstChild, start + 1);
        return letter.getBoundingClientRect().left;
    })"""
    for part in map(turn.locator, (".question", ".reasoning", ".answer")):
        expect(part).to_have_text(text)
        first, second, third = part.evaluate(left_edges)
        assert first > second > third


@pytest.mark.slow
def test_a_phone_opens_on_the_chat(simulated_fleet, page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(simulated_fleet.url)
    expect(page.locator("#workers li")).to_have_count(2)
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
