"""A runner without a model. Its steps take a set time, and it emits varied ordinary words as tokens."""

import math
import time

import numpy as np

from baton_shared.checkpoint import Checkpoint
from baton_shared.rendering.renderer import Renderer
from baton_shared.sampling import Logprobs
from baton_worker.cache import capacity
from baton_worker.cache.kinds import Attention, LayerKind
from baton_worker.engine.step import Draw, Pages, Result, SharedPool, Span, Step
from baton_worker.runner.sampling.reasoning import ReasoningBudgets
from baton_worker.settings import WorkerSettings

_DEFAULT_CACHE_TOKENS = 2**19
_BLOCK = bytes(16)
_PROMPT_TOKENS_PER_STEP = 512  # this many prompt tokens take as long as one more step
_NUM_CANDIDATES = 8192


class Simulator:
    dtype = "none"
    weights = "simulated"
    shared: SharedPool | None = None

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint, renderer: Renderer) -> None:
        self.kinds: tuple[LayerKind, ...] = (Attention(block_size=settings.block_size),)
        self.num_pages = capacity.pages_for_tokens(self.kinds, settings.kv_cache_tokens or _DEFAULT_CACHE_TOKENS)
        self.max_model_len = capacity.longest_sequence(settings, self.kinds, self.num_pages, checkpoint.max_positions)
        self.vocab_size = renderer.vocab_size
        self._step_seconds = settings.step_ms / 1000
        self._end_of_text_ids = checkpoint.end_of_text_ids
        self._budgets = ReasoningBudgets()
        excluded = renderer.special_ids | checkpoint.end_of_text_ids
        candidates = [token for token in range(min(self.vocab_size, _NUM_CANDIDATES)) if token not in excluded]
        texts = renderer.tokenizer.decode_batch([[token] for token in candidates])
        self._words = [token for token, text in zip(candidates, texts, strict=True) if text.strip().isalpha()]

    def run(self, step: Step) -> list[Result]:
        num_prompt_tokens = sum(len(span.token_ids) - 1 for span in step.spans)
        deadline = time.monotonic() + self._step_seconds * (1 + num_prompt_tokens / _PROMPT_TOKENS_PER_STEP)
        self._budgets.keep_only(step.draws)
        results = [self._result(span) for span in step.spans]
        time.sleep(max(0.0, deadline - time.monotonic()))
        return results

    def block_bytes(self, kind: int) -> int:
        return len(_BLOCK)

    def read_block(self, kind: int, pages: Pages, num_tokens: int) -> bytes:
        return _BLOCK

    def write_block(self, kind: int, pages: Pages, data: bytes | memoryview) -> None:
        pass

    def _result(self, span: Span) -> Result:
        result = Result(scores=[self._logprobs(target, span.num_logprobs) for target in span.targets])
        if span.draw:
            result.token_id = self._pick(span.draw)
            if span.draw.sampling.num_logprobs is not None:
                result.logprobs = self._logprobs(result.token_id, span.draw.sampling.num_logprobs)
        return result

    def _pick(self, draw: Draw) -> int:
        """As with a model, the same request gives the same tokens on any path."""
        if (forced := self._budgets.forced_token(draw)) is not None:
            return forced
        noise = (draw.sampling.seed, draw.choice) if draw.sampling.temperature else ()
        prompt_end = draw.token_ids[max(0, draw.num_prompt_tokens - 32) : draw.num_prompt_tokens]
        number = hash((*noise, draw.position, *prompt_end))
        if draw.allowed is None:
            return self._words[number % len(self._words)]
        is_allowed = np.unpackbits(draw.allowed.view(np.uint8), bitorder="little").view(bool)
        if ends := [token for token in self._end_of_text_ids if token < len(is_allowed) and is_allowed[token]]:
            return min(ends)
        allowed = np.flatnonzero(is_allowed)
        return int(allowed[number % len(allowed)])

    def _logprobs(self, token_id: int, count: int) -> Logprobs:
        uniform = -math.log(len(self._words))
        top = [token_id, *(word for word in self._words[:count] if word != token_id)][:count]
        return Logprobs(uniform, [(token, uniform) for token in top])
