import argparse
import tomllib
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Meta, Struct

from baton_deploy.cli.commands import COMMANDS
from baton_deploy.cli.flags import add_flags, as_variables, flags_of, make_settings, read_flags
from baton_deploy.cli.main import parse
from baton_router.settings import RouterSettings
from baton_shared.errors import StartupError
from baton_worker.settings import WorkerSettings
from tests.deploy.environments import ROOT
from tests.deploy.launches import refusal
from tests.fleet import SECRET


def values_of(line, **variables):
    return parse(line.split(), variables)[1]


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset():
    values = values_of("router --port 1 m", BATON_PORT="2", BATON_HOST="::1", BATON_ADMIN_KEY="", BATON_MODEL="other")
    assert values == {"model": "m", "port": 1, "host": "::1"}


def test_the_model_can_come_from_its_variable():
    assert values_of("worker", BATON_MODEL="m") == {"model": "m"}


def test_a_repeatable_setting_takes_flags_commas_or_json():
    assert values_of("router m --api-key a,b --api-key c")["api_key"] == ("a,b", "c")
    assert values_of("router m", BATON_API_KEY="a, b\r\n")["api_key"] == ("a", "b")
    assert values_of("router m", BATON_API_KEY='["a,b"]')["api_key"] == ("a,b",)


def test_a_switch_is_turned_on_and_off():
    assert values_of("worker m --simulate")["simulate"] is True
    assert values_of("worker m", BATON_SIMULATE="1")["simulate"] is True
    assert values_of("worker m", BATON_SIMULATE="false")["simulate"] is False
    assert values_of("worker m --no-simulate", BATON_SIMULATE="true")["simulate"] is False


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *[(f"worker m --memory-fraction={bad}", "above 0, below 1") for bad in ("0", "-0.5", "1", "nan", "inf", "x")],
        ("worker m --block-size 17", "--block-size must be .* a multiple of 16"),
        ("worker m --threads 1.5", "--threads must be a whole number"),
        ("worker m --dtype int4", "--dtype must be one of auto, bfloat16, float16, float32"),
        ("worker m --name a:b", "--name must be text that matches"),
        ("router m --api-key=", "--api-key has an empty value"),
        ("router m --default-chat-template-kwargs [1]", "must be a JSON object"),
        ("router m --default-chat-template-kwargs " + '{"a":' * 50_000, "must be a JSON object"),
        ("router m --prot 1", "no flag --prot; the nearest is --port"),
        ("router m --por 1", "no flag --por;"),
        ("router m extra", "one MODEL"),
        ("router", "Give MODEL, or set BATON_MODEL"),
        ("up m --generation 0", "--generation must be a whole number, at least 1"),
    ],
    ids=lambda text: text[:50],
)
def test_a_bad_value_is_refused_by_name(line, message):
    with pytest.raises(StartupError, match=message):
        values_of(line)


def test_a_bad_variable_is_refused_by_its_own_name():
    with pytest.raises(StartupError, match="BATON_PORT must be a whole number"):
        values_of("router m", BATON_PORT="tcp://10.0.0.1:80")


@pytest.mark.parametrize("line", ["router m --api-kye hunter2", "router m --api-kye=hunter2", "router m hunter2"])
def test_a_mistyped_flag_does_not_print_its_key(line):
    with pytest.raises(StartupError) as refused:
        values_of(line)
    assert "hunter2" not in str(refused.value)


def test_a_new_field_needs_no_other_edit():
    class Settings(Struct):
        weight: Annotated[tuple[float, ...], Meta(description="100% new.")] = ()

    parser, flags = argparse.ArgumentParser(), flags_of(Settings)
    add_flags(parser, flags)
    assert "100% new." in parser.format_help()
    assert read_flags(flags, parser.parse_args([]), {"BATON_WEIGHT": "1,2.5"}, {}) == {"weight": (1.0, 2.5)}
    with pytest.raises(StartupError, match="--weight must be a number"):
        read_flags(flags, parser.parse_args(["--weight", "nan"]), {}, {})


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    keys=st.lists(st.text(min_size=1)).map(tuple),
    controls=st.dictionaries(st.text(), st.booleans() | st.text()),
    share=st.floats(0, 1),
)
def test_settings_reach_a_child_unchanged(keys, controls, share):
    sent = RouterSettings(model="m", api_key=keys, default_chat_template_kwargs=controls, rerender_share=share)
    inherited = {"BATON_ADMIN_KEY": "not for this child"}
    assert make_settings(RouterSettings, values_of("router", **inherited | as_variables(sent))) == sent


def test_up_takes_every_router_and_worker_flag_but_the_role():
    fields = {*RouterSettings.__struct_fields__, *WorkerSettings.__struct_fields__}
    assert fields - {flag.field for flag in COMMANDS["up"].flags} == {"role"}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_names_every_variable(command, capsys):
    with pytest.raises(SystemExit):
        values_of(f"{command} --help")
    text = capsys.readouterr().out
    assert all(flag.variable in text for flag in COMMANDS[command].flags)
    assert all(f"\n{flag.group.value}:\n" in text for flag in COMMANDS[command].flags)
    assert COMMANDS[command].example in text


@pytest.mark.parametrize("name", COMMANDS)
def test_each_example_is_a_valid_command_line(name):
    assert parse(COMMANDS[name].example.partition("baton ")[2].split(), {})[0] is COMMANDS[name]


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        values_of("--version")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"baton {version}\n"


@pytest.mark.parametrize("command", ["router", "worker"])
def test_a_member_refuses_in_one_line(command, tmp_path):
    assert "BATON_SECRET" in refusal(command, tmp_path)
    assert "has no config.json" in refusal(command, tmp_path, variables={"BATON_SECRET": SECRET})
