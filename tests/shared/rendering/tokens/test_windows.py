"""A long text is tokenized in windows, with the ids of one full tokenization, and only as far as is needed."""

import json
import random

import pytest
from tokenizers import Tokenizer

from baton_shared.errors import PromptTooLongError, RequestError
from baton_shared.rendering.chat import Chat
from baton_shared.rendering.tokens import windows
from baton_shared.rendering.tokens.text_encoder import TextEncoder
from tests.shared.rendering.tokens.test_prompt_encoder import FRAGMENTS, TOKENIZERS, cloned
from tests.shared.rendering.tokens.test_text_encoder import SPLITS, revealing_tokenizer
from tests.templates import real_template, small_renderer, small_tokenizer

SOURCE = real_template("smollm2")
HUGE = {"digits": "1234567" * 300_000 + "\u017f", "word": "a" * 2_000_000, "turns": "<|im_end|>" * 200_000}


def chat_of(text):
    return Chat(messages=[{"role": "user", "content": text}])


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that reaches a tokenizer library."""
    lengths, encode = [], TextEncoder.encode
    monkeypatch.setattr(
        TextEncoder, "encode", lambda self, text, **how: lengths.append(len(text)) or encode(self, text, **how)
    )
    return lengths


@pytest.mark.parametrize("kind", [*TOKENIZERS, *SPLITS])
def test_windows_give_the_ids_of_one_full_tokenization(kind, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 200)
    monkeypatch.setattr(windows, "_OVERLAP_CHARS", 32)
    monkeypatch.setattr(windows, "_MAX_CUTS_TRIED", 16)
    source = "<s>{{ messages[0].content }}</s>"
    tokenizer = cloned(TOKENIZERS[kind](source)) if kind in TOKENIZERS else revealing_tokenizer(kind)
    renderer = small_renderer(source, tokenizer)
    rng = random.Random(kind)
    for _ in range(25):
        text = "".join(each * rng.choice([1, 1, 1, 2, 7, 150]) for each in rng.choices(FRAGMENTS, k=60))
        prompt = f"<s>{text}</s>"
        assert renderer.render(chat_of(text)).tolist() == tokenizer.encode(prompt, add_special_tokens=False).ids
        assert renderer.encode(prompt * 2).tolist() == tokenizer.encode(prompt * 2).ids


@pytest.mark.parametrize("style", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("text", HUGE)
def test_a_huge_prompt_is_refused_after_its_first_window(text, style, encoded):
    renderer = small_renderer(SOURCE, small_tokenizer(SOURCE, style=style))
    for tokenize, prompt in ((renderer.render, chat_of(HUGE[text])), (renderer.encode, HUGE[text])):
        encoded.clear()
        with pytest.raises(PromptTooLongError) as refusal:
            tokenize(prompt, max_tokens=8192)
        assert refusal.value.max_model_len == 8192 < refusal.value.num_tokens
        assert sum(encoded) < 2 * windows.WINDOW_CHARS


def test_a_prompt_of_exactly_the_limit_passes_whether_or_not_it_is_cached():
    renderer, chat = small_renderer(SOURCE), chat_of("What is the weather?")
    ids = renderer.render(chat, "cached")
    for cache_key in ("cached", "new"):
        with pytest.raises(PromptTooLongError, match=f"resulted in {len(ids)} tokens"):
            renderer.render(chat, cache_key, max_tokens=len(ids) - 1)
        assert renderer.render(chat, cache_key, max_tokens=len(ids)) == ids


def test_counting_holds_one_window_at_a_time(encoded):
    small_renderer(SOURCE).render(chat_of(HUGE["digits"][-400_000:]))
    assert max(encoded) == windows.WINDOW_CHARS


def test_work_stops_once_it_is_cancelled(encoded):
    renderer = small_renderer(SOURCE)
    with pytest.raises(RequestError, match="cancelled"):
        renderer.render(chat_of(HUGE["word"]), is_cancelled=lambda: sum(encoded) > 1000)
    assert sum(encoded) < 2 * windows.WINDOW_CHARS
    encoded.clear()
    with pytest.raises(RequestError, match="cancelled"):
        renderer.render(Chat(messages=[{"role": "user", "content": "Hi"}] * 1000), is_cancelled=lambda: True)
    assert not encoded


@pytest.mark.parametrize("missing", ["\u0104", "\u0100"])  # the bytes 0x04 and 0x00
def test_a_byte_that_the_vocabulary_lacks_is_dropped_as_transformers_drops_it(missing):
    spec = json.loads(small_tokenizer(SOURCE).to_str())
    spec["model"]["vocab"]["unused"] = spec["model"]["vocab"].pop(missing)
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    assert small_renderer(SOURCE, tokenizer).encode("a\x04b\x00c").tolist() == tokenizer.encode("a\x04b\x00c").ids
