import random

import pytest

from baton_router.output.detokenizer import Detokenizer, TokenTexts
from tests.templates import small_tokenizer

STYLES = ["byte_level", "sentencepiece"]
FRAGMENTS = [
    "the",
    " user",
    " ",
    "  ",
    "\n",
    "é",
    "日本",
    "🙂",
    "👩‍👩‍👧",
    "\ufffd",
    "Ġ",
    "<0x41>",
    "</s>",
    "<think>",
    ".",
]


def tokenizer_of(style):
    return small_tokenizer("<think>", style=style)


def special_ids(tokenizer):
    return {token_id for token_id, token in tokenizer.get_added_tokens_decoder().items() if token.special}


def pieces(tokenizer, token_ids, **options):
    detokenizer = Detokenizer(TokenTexts(tokenizer), special_ids(tokenizer), **options)
    return [*map(detokenizer.add, token_ids), detokenizer.end()]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("keep_special", [False, True])
def test_joined_pieces_are_the_full_decoding(style, keep_special):
    tokenizer, rng = tokenizer_of(style), random.Random(1)
    kept_ids = special_ids(tokenizer) if keep_special else frozenset()
    for _ in range(200):
        token_ids = tokenizer.encode("".join(rng.choices(FRAGMENTS, k=rng.randrange(8)))).ids[rng.randrange(2) :]
        expected = tokenizer.decode(token_ids, skip_special_tokens=not keep_special)
        assert "".join(pieces(tokenizer, token_ids, kept_ids=kept_ids)) == expected


def test_bytes_that_are_no_text_decode_as_the_tokenizer_does():
    tokenizer, rng = tokenizer_of("byte_level"), random.Random(2)
    for _ in range(300):
        token_ids = rng.choices(range(tokenizer.get_vocab_size() + 5), k=12)  # a model's padding ids too
        assert "".join(pieces(tokenizer, token_ids)) == tokenizer.decode(token_ids)


@pytest.mark.parametrize("style", STYLES)
def test_a_character_appears_with_its_last_byte_even_if_it_is_a_real_replacement_character(style):
    tokenizer = tokenizer_of(style)
    token_ids = tokenizer.encode("\ufffd" * 1000, add_special_tokens=False).ids[-3000:]
    assert pieces(tokenizer, token_ids) == ["", "", "\ufffd"] * 1000 + [""]


def test_a_continuation_keeps_its_leading_space():
    tokenizer = tokenizer_of("sentencepiece")
    token_ids = tokenizer.encode("the user", add_special_tokens=False).ids
    assert "".join(pieces(tokenizer, token_ids)) == "the user"
    assert "".join(pieces(tokenizer, token_ids, continues=True)) == " the user"


@pytest.mark.parametrize("style", STYLES)
def test_parts_of_a_character_have_their_own_bytes_and_labels(style):
    tokenizer = tokenizer_of(style)
    vocabulary, token_ids = TokenTexts(tokenizer), tokenizer.encode("🙂", add_special_tokens=False).ids[-4:]
    assert b"".join(map(vocabulary.bytes_of, token_ids)) == "🙂".encode()
    assert [*map(vocabulary.label, token_ids)] == [r"\xf0", r"\x9f", r"\x99", r"\x82"]
