"""Reads settings from a TOML file, whose keys are the flags' names."""

import difflib
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from baton_deploy.cli.vllm_flags import find_vllm_flag
from baton_shared.errors import StartupError


def read_settings_file(path: str, fields: Collection[str]) -> dict[str, tuple[Any, str]]:
    """Maps each field to its value and to its name in errors. No error repeats a value, which may be a key."""
    try:
        table = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise StartupError(f"--config {path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        advice = " Baton does not read vLLM's YAML: write `key = value`." if path.endswith((".yaml", ".yml")) else ""
        raise StartupError(f"--config {path} is not valid TOML: {error}.{advice}") from error
    given: dict[str, tuple[Any, str]] = {}
    for key, value in table.items():
        field = key.replace("-", "_")
        if field not in fields:
            raise StartupError(f"{path} has an unknown key {key!r}. {_advise(field, value, fields)}")
        if field in given:
            raise StartupError(f"{path} sets {key} twice, with - and with _. Keep one.")
        given[field] = msgspec.to_builtins(value), f"{key} in {path}"  # a date becomes its text
    return given


def _advise(field: str, value: Any, fields: Collection[str]) -> str:
    if vllm_flag := find_vllm_flag(f"--{field}"):
        return f"It is a vLLM setting. {vllm_flag.advice}"
    if close := difflib.get_close_matches(field.lower().removeprefix("baton_"), fields, n=1, cutoff=0.7):
        return f"The nearest is {close[0].replace('_', '-')}."
    if isinstance(value, dict):
        return "The file has no sections: write each setting at the top level."
    return "The keys are the flags that `baton COMMAND --help` lists."
