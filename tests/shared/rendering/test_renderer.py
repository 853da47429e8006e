import subprocess
import sys
import time
from datetime import UTC, datetime

import pytest
from transformers import AutoTokenizer

from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import RequestError, StartupError
from baton_shared.rendering.chat import Chat, Controls
from baton_shared.rendering.renderer import Renderer
from baton_shared.rendering.report import report
from tests.templates import BOS, model_folder, real_template, small_renderer, small_tokenizer

HELLO = Chat(messages=[{"role": "user", "content": "Hi"}])
LOAD = """
import sys
from baton_shared.checkpoint import Checkpoint
from baton_shared.rendering.renderer import Renderer
print(Renderer.load(Checkpoint.open(sys.argv[1])).fingerprint, {"torch", "transformers"} & set(sys.modules))
"""


def load_elsewhere(folder):
    return subprocess.run([sys.executable, "-c", LOAD, folder], capture_output=True, text=True, check=False)


def test_a_real_model_gives_the_ids_of_transformers():
    checkpoint = Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    renderer, oracle = Renderer.load(checkpoint), AutoTokenizer.from_pretrained(checkpoint.folder)
    # transformers splits digits otherwise than this model's tokenizer.json says.
    text = "In  2024, na\u00efve \U0001f600\n\n  12345 they'll\tgo" + real_template("gptoss")
    messages = [{"role": "user", "content": text}]
    ids = renderer.render(Chat(messages=messages))
    assert ids.tolist() == oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert renderer.encode(text + "<|im_end|>").tolist() == oracle.encode(text + "<|im_end|>")
    assert renderer.decode(ids, skip_special_tokens=True) == oracle.decode(ids.tolist(), skip_special_tokens=True)
    assert renderer.vocab_size == len(oracle)
    assert renderer.special_ids >= set(oracle.all_special_ids)


def test_another_process_gets_the_same_fingerprint_without_importing_torch(tmp_path):
    checkpoint = model_folder(tmp_path, {"default": real_template("qwen3"), "short": "{{ messages }}"})
    assert load_elsewhere(tmp_path).stdout == f"{Renderer.load(checkpoint).fingerprint} set()\n"


def test_a_broken_or_missing_tokenizer_stops_start_up(tmp_path):
    checkpoint = model_folder(tmp_path, None)
    (tmp_path / "tokenizer.json").write_text("{")
    assert "StartupError: The tokenizer in" in load_elsewhere(tmp_path).stderr
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").unlink()
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        Renderer.load(checkpoint)


def test_a_model_without_a_template_serves_raw_prompts_only(tmp_path):
    renderer = Renderer.load(model_folder(tmp_path, None))
    assert renderer.decode(renderer.encode("Hi")) == f"{BOS}Hi"
    with pytest.raises(RequestError, match="--chat-template"):
        renderer.render(HELLO)
    with pytest.raises(RequestError, match="surrogate"):
        renderer.encode("\udc00")


def test_a_template_file_replaces_the_models_whatever_its_line_ends(tmp_path):
    checkpoint = model_folder(tmp_path / "model", "own")
    (tmp_path / "clean").write_bytes(b"A\n{{ messages[0].content }}\n")
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbfA\r\n{{ messages[0].content }}\r\n")
    clean, windows = (Renderer.load(checkpoint, str(tmp_path / name)) for name in ("clean", "windows"))
    assert clean.render_text(HELLO) == windows.render_text(HELLO) == "A\nHi"
    assert clean.fingerprint == windows.fingerprint != Renderer.load(checkpoint).fingerprint


def test_blank_lines_after_a_template_files_last_statement_are_not_printed(tmp_path):
    (file := tmp_path / "padded").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}\n \n\n")
    assert Renderer.load(model_folder(tmp_path / "model", "own"), str(file)).render_text(HELLO) == "Hi\n"


@pytest.mark.parametrize(
    "content", [None, b"", b"\xff", b"404: Not Found", b"{% if %}", b"{% unknown %}", b"{{ 1 | unknown }}"]
)
def test_a_bad_template_file_stops_start_up(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.jinja").write_bytes(content)
    with pytest.raises(StartupError, match="--chat-template"):
        Renderer.load(model_folder(tmp_path / "model", "own"), str(tmp_path / "bad.jinja"))


def test_a_template_that_writes_bos_gets_no_second_one():
    renderer = small_renderer(real_template("llama3"))
    assert renderer.render(HELLO).count(renderer.tokenizer.token_to_id(BOS)) == 1


def test_the_date_is_the_chats_in_utc():
    chat = Chat(messages=HELLO.messages, now=datetime(2030, 5, 6, 23, 30, tzinfo=UTC).timestamp())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EAST-12")
        time.tzset()
        prompt = small_renderer(real_template("llama3_2")).render_text(chat)
    time.tzset()
    assert "06 May 2030" in prompt


@pytest.mark.parametrize(
    "expression",
    [
        "messages.__class__.__name__",
        "messages[0].__class__.__name__",
        "'{0.__class__.__name__}'.format(messages)",
        "namespace().__dict__.items()",
        "namespace(__class__=1)",
        "messages[0].clear()",
        "dict.clear(messages[0])",
    ],
)
def test_a_template_cannot_reach_python_or_change_its_input(expression):
    with pytest.raises(RequestError):
        small_renderer("{{ " + expression + " }}").render(HELLO)


def test_a_template_that_runs_too_long_is_stopped(monkeypatch):
    renderer = small_renderer("{% for i in range(n | default(1)) %}{% for j in range(1000) %}.{% endfor %}{% endfor %}")
    monkeypatch.setattr("baton_shared.rendering.templates.template.MAX_CPU_SECONDS", 0.01)
    with pytest.raises(RequestError, match="Send fewer messages"):
        renderer.render(Chat(messages=HELLO.messages, controls=Controls(values={"n": 100_000})))


def test_the_report_says_that_the_next_turn_keeps_every_token():
    renderer = small_renderer(real_template("smollm2"))
    result = report(renderer, Chat(messages=HELLO.messages))
    assert result.prompt.endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert result.num_tokens == len(renderer.render(HELLO))
    assert result.summary().endswith("keeps every token.")


def test_the_report_shows_where_the_next_turn_rewrites_the_prompt():
    renderer = small_renderer(real_template("qwen3"))
    result = report(renderer, Chat(messages=HELLO.messages, controls=Controls(values={"enable_thinking": False})))
    assert result.controls == ["enable_thinking"]
    assert result.divergence.before.endswith("<|im_start|>assistant\n")
    assert result.divergence.now == "<think>\n\n</think>\n\n"
    assert result.divergence.then.startswith("An answer.")
    assert f"keeps {result.divergence.num_kept_tokens} of {result.num_tokens} tokens" in result.summary()


@pytest.mark.parametrize(
    ("options", "is_fast"), [({}, True), ({"style": "sentencepiece"}, False), ({"single_word": True}, False)]
)
def test_a_renderer_knows_whether_the_fast_library_tokenizes_its_prompts(options, is_fast):
    source = real_template("qwen3")
    assert small_renderer(source, small_tokenizer(source, **options)).has_fast_tokenizer is is_fast
