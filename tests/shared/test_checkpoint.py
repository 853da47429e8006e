"""A checkpoint's files are read as transformers and other servers read them."""

import base64
import json
import os
import subprocess
import sys

import pytest

from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import StartupError
from baton_shared.rendering.chat import Chat
from baton_shared.rendering.renderer import Renderer
from tests.deploy import hub as fake_hub
from tests.templates import BOS, EOS, model_folder, small_tokenizer

SOURCE = '{% for message in messages %}"{{ message.content }}"<|im_end|>\n{% endfor %}'
HELLO = Chat(messages=[{"role": "user", "content": "Hi"}])
token_id = small_tokenizer(SOURCE).token_to_id


def write(path, content):
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer_config.json", {"eos_token": "<|im_end|>"}),
        ("tokenizer_config.json", {"eos_token": {"__type": "AddedToken", "content": "<|im_end|>"}}),
        ("tokenizer_config.json", {"eos_token": EOS, "eot_token": "<|im_end|>"}),
        ("special_tokens_map.json", {"eos_token": {"content": "<|im_end|>"}}),
        ("config.json", {"eos_token_id": token_id("<|im_end|>")}),
        ("config.json", {"eos_token_id": [token_id("<|im_end|>")], "text_config": {"eos_token_id": token_id(EOS)}}),
    ],
)
def test_an_end_of_text_counts_whichever_file_names_it(tmp_path, file, content):
    model_folder(tmp_path, SOURCE)
    write(tmp_path / file, content)
    assert Checkpoint.open(str(tmp_path)).end_of_text_ids == {token_id(EOS), token_id("<|im_end|>")}


def test_an_ordinary_word_that_only_the_config_names_does_not_end_the_text(tmp_path):
    assert model_folder(tmp_path, SOURCE, config={"eos_token_id": 2}).end_of_text_ids == {token_id(EOS)}


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}}, 16384),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, 16384),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}}, 8192),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, 8192),
    ],
)
@pytest.mark.slow
def test_yarn_lengthens_the_context_for_routers_and_workers(tmp_path, rope, expected):
    from baton_worker.runner.loading.config import servable_config, stable_positions

    checkpoint = model_folder(tmp_path, SOURCE, config=rope)
    assert checkpoint.max_positions == stable_positions(servable_config(checkpoint)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_if_the_tokenizer_has_none(tmp_path, file):
    write(tmp_path / file, {"chat_template": SOURCE})
    assert Renderer.load(model_folder(tmp_path, None)).render_text(HELLO) == '"Hi"<|im_end|>\n'
    assert Renderer.load(model_folder(tmp_path, "own")).render_text(HELLO) == "own"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "template"), [("chat_template.json", SOURCE), ("mounted", [{"name": "default", "template": SOURCE}])]
)
def test_a_template_file_may_be_json(tmp_path, name, template):
    write(tmp_path / name, {"chat_template": template})
    renderer = Renderer.load(model_folder(tmp_path / "model", "own"), str(tmp_path / name))
    assert renderer.render_text(HELLO) == '"Hi"<|im_end|>\n'


@pytest.mark.parametrize("text", ['{"eos_token": "</s>"}', '{"chat_template": "cut', '"{{ messages }}"'])
def test_json_without_a_template_never_becomes_the_prompt(tmp_path, text):
    (tmp_path / "given.json").write_text(text)
    with pytest.raises(StartupError, match="chat_template"):
        Renderer.load(model_folder(tmp_path / "model", "own"), str(tmp_path / "given.json"))


@pytest.mark.slow
def test_a_tekken_tokenizer_loads_whether_or_not_mistral_common_is_installed(tmp_path):
    specials = ["<unk>", BOS, EOS, "[INST]", "[/INST]"]
    specials += ["[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]"]
    specials += ["[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
    words = [bytes([byte]) for byte in range(256)] + [b"Hi"]
    sizes = {"num_vocab_tokens": 257, "default_vocab_size": 277, "default_num_special_tokens": 20}
    tekken = {
        "config": {"pattern": r"\w+|\W", "version": "v3", **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(word).decode(), "token_str": None}
            for rank, word in enumerate(words)
        ],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(specials)],
    }
    write(tmp_path / "tekken.json", tekken)
    write(tmp_path / "config.json", {"model_type": "mistral"})
    (tmp_path / "chat_template.jinja").write_text("[INST]{{ messages[0].content }}[/INST]")
    assert Renderer.load(Checkpoint.open(str(tmp_path))).render(HELLO).tolist() == [3, 20 + 256, 4]


@pytest.fixture
def hub(tmp_path):
    """Serves a model whose shards have unusual names, beside files that nobody needs."""
    folder = model_folder(tmp_path / "model", SOURCE).folder
    write(folder / "model.safetensors.index.json", {"weight_map": {"a": "part-1.safetensors", "b": "2.safetensors"}})
    for name in ("part-1.safetensors", "2.safetensors", "model-fp8.safetensors", "trainer_state.json"):
        write(folder / name, name)
    with fake_hub.serving(tmp_path / "cache") as server:
        server.models["some/model"] = folder
        yield server


def run(hub, code, **variables):
    """Run in a new process, since huggingface_hub reads its variables once. Return the text of a `StartupError`."""
    program = f"""
import time
from baton_shared.checkpoint import Checkpoint, StartupError
time.sleep = lambda seconds: None  # between retries
try:
    {code}
except StartupError as error:
    print(error)
"""
    env = os.environ | hub.variables | variables
    child = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr
    return child.stdout


DOWNLOAD = "Checkpoint.open('some/model').download_weights()"


def test_the_shards_that_the_index_names_are_downloaded_and_no_others(hub):
    assert not run(hub, DOWNLOAD)
    assert {name for name in hub.downloads if name.endswith(".safetensors")} == {"part-1.safetensors", "2.safetensors"}


@pytest.mark.parametrize(("missing", "is_served"), [("trainer_state.json", True), ("generation_config.json", False)])
def test_an_offline_cache_needs_only_the_files_that_transformers_reads(hub, missing, is_served):
    fill = f"import huggingface_hub; huggingface_hub.snapshot_download('some/model', ignore_patterns='{missing}')"
    run(hub, fill)
    for code in (DOWNLOAD, f"Checkpoint.open('some/model', '{fake_hub.COMMIT}').download_weights()"):
        error = run(hub, code, HF_HUB_OFFLINE="1")
        assert not error if is_served else "not in the local cache" in error


def test_a_download_that_drops_ends_in_one_line(hub):
    hub.dropped.add("tokenizer.json")
    (line,) = run(hub, DOWNLOAD).splitlines()
    assert line.startswith("The download of some/model failed (peer closed connection")


def test_a_cache_that_cannot_be_written_is_named_in_one_line(hub, tmp_path):
    (tmp_path / "file").touch()
    (line,) = run(hub, DOWNLOAD, HF_HUB_CACHE=str(tmp_path / "file" / "hub")).splitlines()
    assert f"{tmp_path}/file/hub can be written" in line
