import numpy as np
import pytest

from baton_shared.errors import RequestError
from baton_worker.engine.grammar import Grammars
from tests.templates import BOS, EOS, small_tokenizer


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return small_tokenizer("", style=request.param)


def ends(tokenizer):
    return frozenset(map(tokenizer.token_to_id, (BOS, EOS)))


def compiled(tokenizer, grammar, padding=100):
    return Grammars(tokenizer, tokenizer.get_vocab_size() + padding, ends(tokenizer)).compile(grammar)


def allowed(matcher):
    mask = matcher.allowed()
    return {token_id for token_id in range(32 * len(mask)) if int(mask[token_id // 32]) >> token_id % 32 & 1}


def test_the_mask_covers_the_logits_and_never_allows_their_padding(tokenizer):
    matcher = compiled(tokenizer, "start: /(?s:.+)/")
    mask = matcher.allowed()
    assert (mask.dtype, len(mask)) == (np.int32, (tokenizer.get_vocab_size() + 100 + 31) // 32)
    assert tokenizer.token_to_id("a") in allowed(matcher)
    assert max(allowed(matcher)) < tokenizer.get_vocab_size()


def test_only_end_of_text_follows_a_complete_grammar(tokenizer):
    matcher = compiled(tokenizer, 'start: "a"')
    assert not allowed(matcher) & ends(tokenizer)
    for token in ("a", EOS):
        matcher.consume([tokenizer.token_to_id(token)])
        assert allowed(matcher) == ends(tokenizer)


def test_a_copy_that_replays_the_output_arrives_at_the_same_mask(tokenizer):
    rng = np.random.default_rng(0)
    start = compiled(tokenizer, 'start: %json {"type": "array", "items": {"type": "string"}, "minItems": 40}')
    stepped, output = start.copy(), []
    for _ in range(60):
        output.append(int(rng.choice(sorted(allowed(stepped)))))
        stepped.consume(output[-1:])
        replayed = start.copy()
        replayed.consume(output)
        assert allowed(replayed) == allowed(stepped)


def test_a_bad_grammar_or_a_forbidden_token_is_an_error(tokenizer):
    with pytest.raises(RequestError, match="cannot be enforced"):
        compiled(tokenizer, "start: <[999999]>")
    matcher = compiled(tokenizer, 'start: "a"')
    matcher.consume([tokenizer.token_to_id("e")])
    with pytest.raises(RequestError):
        matcher.allowed()
