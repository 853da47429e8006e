"""The manual's examples run, its links lead somewhere, and the source that it names exists."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_FOLDERS = ("router", "worker", "shared", "deploy", "benchmarks", "tests", ".ci")
# A Python file, a folder with a slash at its end, or anything under one of the source folders.
SOURCE_PATH = re.compile(rf"\w[\w/]*(\.py|/)|({'|'.join(SOURCE_FOLDERS)}|baton_\w+)/[\w./-]+")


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


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


@pytest.fixture(scope="module")
def source_paths():
    return [f"/{path.relative_to(ROOT)}" for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_paths_that_a_page_names_exist(page, source_paths):
    """A page may leave out the beginning of a path, as in `engine/sequence.py`."""
    words = [word for code in re.findall(r"`([^`]+)`", prose(page)) for word in code.split()]
    named = [word for word in words if SOURCE_PATH.fullmatch(word)]
    known = [*source_paths, *(f"/{folder}" for folder in SOURCE_FOLDERS)]
    assert [name for name in named if not any(path.endswith(f"/{name.rstrip('/')}") for path in known)] == []
