import codecs
import json
import subprocess

import pytest
from transformers import AutoTokenizer

from baton_deploy.cli.main import parse
from baton_shared.errors import StartupError
from tests.deploy.launches import BATON, environment
from tests.templates import model_folder, real_template

MESSAGES = [{"role": "user", "content": "Où est Paris ?"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"), real_template("qwen3"), eos="<|im_end|>").folder


def render(*words):
    command, values = parse(["render", *map(str, words)], {})
    command.run(values)


def test_a_piped_request_shows_the_prompt_that_transformers_makes(model):
    request = json.dumps({"messages": MESSAGES}).encode()
    done = subprocess.run([*BATON, "render", model], input=request, env=environment(), capture_output=True, check=True)
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert done.stdout.decode() == prompt
    assert f"Tokens:    {len(tokenizer.encode(prompt, add_special_tokens=False))}\n" in done.stderr.decode()
    assert b"enable_thinking" in done.stderr and b"keeps every token" in done.stderr


def test_a_control_that_spoils_the_cache_is_shown(model, tmp_path, capsys):
    request = tmp_path / "request.json"
    request.write_bytes(codecs.BOM_UTF8 + json.dumps({"messages": MESSAGES}).encode() + b"\r\n")
    render(model, "--request", request, "--default-chat-template-kwargs", '{"enable_thinking": false}')
    shown = capsys.readouterr()
    assert shown.out.endswith("<think>\n\n</think>\n\n")
    assert "the rest is computed again" in shown.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read"),
        ("{", "not valid JSON"),
        (json.dumps({"messages": MESSAGES, "chat_template_kwargs": {"typo": True}}), "typo"),
    ],
)
def test_what_a_router_would_refuse_is_refused(model, tmp_path, text, message):
    if text:
        (tmp_path / "request.json").write_text(text)
    with pytest.raises(StartupError, match=message):
        render(model, "--request", tmp_path / "request.json")
