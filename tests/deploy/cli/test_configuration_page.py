import re

from baton_deploy.cli.commands import COMMANDS
from tests.deploy.configuration_page import PAGE, with_real_tables

FLAGS = {flag.name for command in COMMANDS.values() for flag in command.flags if not flag.required}


def test_the_tables_are_those_of_the_real_flags():
    page = PAGE.read_text()
    assert page == with_real_tables(page), "Run: python -m tests.deploy.configuration_page"


def test_the_page_names_every_flag_and_no_other():
    named = set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][a-z-]*)", PAGE.read_text()))
    assert {f"--{name}" for name in named} == FLAGS | {"--help", "--version", "--config"}
