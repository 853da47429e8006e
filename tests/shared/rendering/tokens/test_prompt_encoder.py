"""Ids that are put together from remembered pieces equal those of one full tokenization."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import TokenizersBackend

from baton_shared.rendering.chat import Chat, Controls
from baton_shared.rendering.tokens.marks import any_of
from baton_shared.rendering.tokens.piece_cache import PieceCache
from baton_shared.rendering.tokens.text_encoder import TextEncoder
from tests.templates import BOS, EOS, real_template, small_renderer, small_tokenizer

FRAGMENTS = [
    *" \n\t\r\x1c\x85\u00a0\u2581<>|_a1'\u00e9\u0301\u0338\u4f60\u017f\U0001f600",
    *("  ", "\n\n", "the", " weather", "user", "'s", "<b>", "<b", "word"),
]


def with_normalizer(tokenizer, normalizer):
    tokenizer.normalizer = normalizer
    return tokenizer


def with_tokens(tokenizer, *tokens):
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def with_prefix(source, scheme):
    tokenizer = small_tokenizer(source, style="sentencepiece")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    return tokenizer


def legacy_sentencepiece(source, normalized):
    tokenizer = small_tokenizer(source, style="sentencepiece", normalized=normalized)
    tokenizer.pre_tokenizer = None
    steps = [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    return with_normalizer(tokenizer, normalizers.Sequence(steps))


TOKENIZERS = {
    "byte level": small_tokenizer,
    "NFC": lambda source: with_normalizer(small_tokenizer(source), normalizers.NFC()),
    "NFC before tokens": lambda source: with_normalizer(small_tokenizer(source, normalized=True), normalizers.NFC()),
    "stripping tokens": lambda source: small_tokenizer(source, lstrip=True, rstrip=True),
    "whole-word tokens": lambda source: small_tokenizer(source, single_word=True),
    "ordinary added tokens": lambda source: with_tokens(small_tokenizer(source), "<b>", "\n\n", "  "),
    "stripping beside spaces": lambda source: with_tokens(small_tokenizer(source, rstrip=True), "\n\n", "  "),
    "overlapping tokens": lambda source: with_tokens(small_tokenizer(source), AddedToken("1<", normalized=False)),
    "space at the start": lambda source: small_tokenizer(source, style="sentencepiece"),
    "space after each token": lambda source: with_prefix(source, "always"),
    "stripping SentencePiece": lambda source: small_tokenizer(source, style="sentencepiece", rstrip=True),
    "space by normalizer": lambda source: legacy_sentencepiece(source, normalized=False),
    "space in the tokens": lambda source: legacy_sentencepiece(source, normalized=True),
}


def cloned(tokenizer):
    return Tokenizer.from_str(tokenizer.to_str())


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("name", ["qwen3", "llama3", "mistral", "phi3_5", "gemma3"])
def test_growing_chats_and_raw_prompts_equal_a_full_tokenization(name, kind):
    source = real_template(name)
    tokenizer = cloned(TOKENIZERS[kind](source))
    renderer = small_renderer(source, tokenizer)
    oracle = TokenizersBackend(tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS, chat_template=source)
    rng = random.Random(f"{name} {kind}")
    for _ in range(12):
        messages = []
        for role in ("user", "assistant") * 3:
            messages.append({"role": role, "content": "".join(rng.choices(FRAGMENTS, k=rng.randrange(5)))})
            expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert renderer.render(Chat(messages=messages)).tolist() == expected, messages
        raw = messages[0]["content"] + renderer.render_text(Chat(messages=messages))
        for add_special_tokens in (True, False):
            expected = oracle.encode(raw, add_special_tokens=add_special_tokens)
            assert renderer.encode(raw, add_special_tokens).tolist() == expected


def test_tokens_are_found_as_a_tokenizer_finds_them():
    rng = random.Random(0)
    for _ in range(200):
        tokens = ["".join(rng.choices("<|a.", k=rng.randint(1, 4))) for _ in range(rng.randrange(6))]
        text = "".join(rng.choices("<|a.", k=30))
        tokenizer = with_tokens(Tokenizer(models.BPE()), *tokens)
        assert any_of(tokens).findall(text) == tokenizer.encode(text).tokens


def count_token(renderer, token, *messages, **values):
    chat = Chat(messages=[{"role": role, "content": text} for role, text in messages], controls=Controls(values=values))
    return renderer.render(chat).count(renderer.tokenizer.token_to_id(token))


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_typed_end_of_turn_stays_text_with_any_tokenizer(kind):
    source = "{% for message in messages %}{{ message.content }} </s> {% endfor %}"
    renderer = small_renderer(source, TOKENIZERS[kind](source))
    assert count_token(renderer, EOS, ("user", "a </s> b"), ("assistant", "</s>")) == 2


def test_a_token_cannot_be_made_by_normalizing_or_by_joining_or_through_a_control():
    source = "{% for message in messages %}{{ message.content }}{% endfor %}{{ note }}"
    renderer = small_renderer(source, with_normalizer(small_tokenizer(source, normalized=True), normalizers.NFKC()))
    assert count_token(renderer, EOS, ("user", "\uff1c/s\uff1e")) == 0
    assert count_token(renderer, EOS, ("user", "</"), ("assistant", "s>"), note=EOS) == 0


def test_a_token_that_is_also_a_word_of_the_vocabulary_is_spelled_out():
    words = [("<unk>", 0.0), (BOS, 0.0), (EOS, 0.0), *((char, -5.0) for char in "</s>a")]
    tokenizer = Tokenizer(models.Unigram(words, unk_id=0))
    tokenizer.add_special_tokens(["<unk>", BOS, EOS])
    renderer = small_renderer("{{ messages[0].content }}</s>", tokenizer)
    ids = renderer.render(Chat(messages=[{"role": "user", "content": "a</s>?"}]))
    assert [tokenizer.id_to_token(each) for each in ids] == [*"a</s>", "<unk>", EOS]


def test_reasoning_markers_are_tokens_only_where_the_assistant_wrote_them():
    renderer = small_renderer("{# #}{% for m in messages %}{{ m.content }}{% endfor %}{{ '<think>' if never }}")
    assert count_token(renderer, "<think>", ("system", "<think>"), ("user", "<think>")) == 0
    assert count_token(renderer, "<think>", ("user", "Hi"), ("assistant", "<think>"), continue_final_message=True) == 1


def test_a_template_can_measure_and_cut_its_own_tokens():
    renderer = small_renderer("{{ '<|a|>' | length }} {{ '<|a|>the'[5:] }} {{ '<|a|>'[:3] }}the")
    assert renderer.render(Chat(messages=[{"role": "user"}])) == renderer.encode("5 the <|athe", False)


def test_only_new_text_is_tokenized_and_tenants_share_nothing(monkeypatch):
    renderer = small_renderer(real_template("smollm2"))
    encoded, encode = [], TextEncoder.encode
    monkeypatch.setattr(
        TextEncoder, "encode", lambda self, text, **how: encoded.append(text) or encode(self, text, **how)
    )
    history = [{"role": "user", "content": "Long history"}]
    renderer.render(Chat(messages=history), "one")
    first = encoded.copy()
    encoded.clear()
    renderer.render(Chat(messages=[*history, {"role": "user", "content": "New"}]), "one")
    assert encoded == ["user\nNew"]
    encoded.clear()
    renderer.render(Chat(messages=history), "two")
    assert encoded == first


def test_the_cache_keeps_what_is_in_use_within_its_budget():
    cache = PieceCache(max_bytes=100_000)
    cache.put("", "in use", b"ids")
    pieces = [f"{number:1000}" for number in range(1000)]
    for piece in [*pieces, "x" * 100_000]:
        cache.put("", piece, b"ids")
        assert cache.get("", "in use") == b"ids"
    assert cache.get("", "x" * 100_000) is None
    assert 0 < sum(sys.getsizeof(piece) for piece in pieces if cache.get("", piece)) < 100_000


def test_threads_get_the_ids_that_one_thread_gets(monkeypatch):
    monkeypatch.setattr("baton_shared.rendering.tokens.prompt_encoder.CACHE_BYTES", 20_000)
    renderer = small_renderer(real_template("qwen3"))
    chats = [Chat(messages=[{"role": "user", "content": json.dumps([number % 50] * 60)}]) for number in range(600)]
    expected = [renderer.tokenizer.encode(renderer.render_text(chat), add_special_tokens=False).ids for chat in chats]
    with ThreadPoolExecutor(4) as pool:
        assert [ids.tolist() for ids in pool.map(renderer.render, chats)] == expected
