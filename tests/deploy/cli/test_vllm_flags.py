import re
import shlex

import pytest

from baton_deploy.cli.commands import COMMANDS
from baton_deploy.cli.main import parse
from baton_deploy.cli.vllm_flags import VLLM_FLAGS
from baton_shared.errors import StartupError
from tests.deploy.cli.vllm_page import PAGE, with_real_tables

BATON_FLAGS = {flag.name for command in COMMANDS.values() for flag in command.flags}
VLLM_NAMES = [name for flag in VLLM_FLAGS for name in flag.names]


def error_of(line):
    with pytest.raises(StartupError) as refused:
        parse(shlex.split(line), {})
    assert "hunter2" not in str(refused.value)
    return str(refused.value)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve m --api-key hunter2", "Use `baton up MODEL`"),
        ("--api-key hunter2 up m", "Start with a command"),
        ("up --model hunter2", "without a flag"),
        ("up -tp 2 m", "Use --tensor-parallel."),
        ("up m --gpu_memory_utilization=0.9", "Use --memory-fraction."),
        ("up m --no-enable-prefix-caching", "automatic"),
        ("up m -O3", "automatic"),
        ("up m --speculative-config.model hunter2", "lacks speculative decoding"),
        ('up \'--hf-overrides={"a": "hunter2"}\'', "lacks overrides"),
        ("up m --hf-token hunter2", "HF_TOKEN"),
        ("up m --max_model_len 8", "as --max-model-len"),
        ("up m --api-key a hunter2", "repeat the flag"),
        ("up m --dtype half", "half is float16"),
        ("up m --max-model-len 32k", "write the number out"),
        ("up m --max-model-len -1", "automatic"),
        ("router m --max-num-seqs 8", "--max-running is a flag of `baton up` and `baton worker`"),
        ("router m --dtype auto", "--dtype is a flag of `baton up` and `baton worker`"),
    ],
)
def test_a_vllm_command_line_gets_advice(line, advice):
    assert advice in error_of(line)


def test_one_error_covers_every_flag_on_the_line():
    error = error_of("up m " + " ".join(f"{name} hunter2" for name in VLLM_NAMES))
    assert re.findall(r"(\S+) is a vLLM flag", error) == VLLM_NAMES


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("baton.toml", "max_num_seqs = 8", "Use --max-running"),
        ("baton.toml", 'hf-token = "hunter2"', "HF_TOKEN"),
        ("baton.toml", 'dtype = "half"', "half is float16"),
        ("vllm.yaml", "api-key: hunter2", "does not read vLLM's YAML"),
    ],
)
def test_a_vllm_settings_file_gets_advice(tmp_path, name, text, advice):
    (tmp_path / name).write_text(text)
    assert advice in error_of(f"up m --config {tmp_path / name}")


def test_advice_names_only_real_flags_and_hides_none():
    assert {name for flag in VLLM_FLAGS for name in re.findall(r"--[a-z-]+", flag.advice)} <= BATON_FLAGS
    assert BATON_FLAGS.isdisjoint(VLLM_NAMES)


def test_the_page_has_the_same_advice():
    page = PAGE.read_text()
    assert page == with_real_tables(page), "Run: python -m tests.deploy.cli.vllm_page"
