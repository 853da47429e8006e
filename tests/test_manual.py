"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language, fleet):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [block.replace("http://127.0.0.1:8000", fleet.url) for block in blocks]


def test_the_readmes_python_prints_an_answer(simulated_fleet):
    (example,) = examples("README.md", "python", simulated_fleet)
    assert subprocess.check_output([sys.executable, "-c", example]).strip()


def test_the_api_pages_requests_are_answered(simulated_fleet):
    (example,) = examples("docs/apis.md", "sh", simulated_fleet)
    printed = subprocess.check_output(["sh", "-ec", example], text=True)
    for sign in ("data: [DONE]", '"token_logprobs"', '"object":"response"', '"stop_reason":"max_tokens"'):
        assert sign in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_that_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
