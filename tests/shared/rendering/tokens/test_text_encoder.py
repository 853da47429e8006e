"""The faster tokenizer library gives the ids of the reference one."""

import random
from array import array

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from baton_shared.rendering.tokens.text_encoder import TextEncoder
from tests.templates import small_tokenizer

# The rules by which today's model families split text into words.
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPLITS = {
    "gpt2": [],
    "qwen": [rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"],
    "llama3": [rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"],
    "o200k": [
        rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?|\p{{N}}{{1,3}}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
    ],
    "several steps": [
        r"\p{N}{1,3}",
        rf"[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
    ],
}
FRAGMENTS = [*"aA1! \t\n\r'sStdm/.\u00e9\u4e2d\u0301\u00a0\u2028\u017f\u212a\x00\x1c\x85\u0663\U0001f600", "  ", "'ll"]


def revealing_tokenizer(kind):
    """Any byte merges with a letter, digit, sign or space beside it, so a different split shows in the ids."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    anchors = "aA1!\u0109\u010a\u0120"  # the last three are tab, newline and space
    merges = sorted({pair for anchor in anchors for byte in alphabet for pair in ((anchor, byte), (byte, anchor))})
    random.Random(0).shuffle(merges)
    vocab = {word: number for number, word in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[kind]]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level]) if steps else byte_level
    if kind == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def differences(kind, texts):
    tokenizer = revealing_tokenizer(kind)
    encoder = TextEncoder(tokenizer, ())
    assert encoder.is_fast
    expected = (array("I", tokenizer.encode(text).ids).tobytes() for text in texts)
    return [text for text, ids in zip(texts, expected, strict=True) if encoder.encode(text, starts_prompt=True) != ids]


@pytest.mark.parametrize("kind", SPLITS)
def test_random_text_and_long_runs(kind):
    rng = random.Random(kind)
    texts = ["".join(rng.choices(FRAGMENTS, k=rng.randrange(14))) for _ in range(3000)]
    assert not differences(kind, [*texts, "a'\u017fa", "\t\u180e\t1", *(char * 20_000 + "x" for char in " \naA1!")])


@pytest.mark.slow
@pytest.mark.parametrize("kind", SPLITS)
def test_every_code_point_of_the_first_two_planes(kind):
    chars = [chr(point) for point in range(0x20000) if not 0xD800 <= point <= 0xDFFF]
    assert not differences(kind, [f"a{c}a 1{c}1!{c}!\t{c}\tA{c}A x'{c}a{c}\u0323" for c in chars])


def test_other_kinds_of_tokenizer_use_the_reference_library():
    assert not TextEncoder(small_tokenizer("", style="sentencepiece"), ()).is_fast
    lowercasing = small_tokenizer("")
    lowercasing.normalizer = normalizers.Lowercase()
    assert not TextEncoder(lowercasing, ()).is_fast
