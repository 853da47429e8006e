"""A model in integers, whose every token depends on all that each layer kind can see. It needs no torch.

`expected` computes it over plain lists, and `ToyRunner` over pages, so a wrong, stale or doubly used block shows.
"""

from array import array
from itertools import count

import msgspec

from baton_shared.sampling import Logprobs, Sampling
from baton_shared.wire.messages import StartRequest
from baton_worker.cache.kinds import Attention, Recurrent
from baton_worker.cache.prompt import Prompt
from baton_worker.engine.sequence import Sequence
from baton_worker.engine.step import Result
from baton_worker.settings import WorkerSettings

BLOCK = 4
VOCAB_SIZE = 50
FULL = Attention(block_size=BLOCK)
WINDOWED = Attention(block_size=BLOCK, window=10, num_pages=2)
RECURRENT = Recurrent(block_size=BLOCK, num_pages=3)
KINDS = {
    "full": (FULL,),
    "windowed": (WINDOWED,),
    "several windows": (FULL, WINDOWED, Attention(block_size=BLOCK, window=3)),
    "hybrid": (FULL, RECURRENT),
    "recurrent": (RECURRENT,),
    "everything": (FULL, WINDOWED, RECURRENT),
}
_IDS = count()


def settings(**changes):
    return WorkerSettings(model="toy", **{"step_tokens": 16} | changes)


def new_sequence(pool, prompt, max_tokens=1, output=(), *, sampling=None, shared=None, **start):
    sampling = Sampling(max_tokens=max_tokens, **sampling or {})
    start = {"request_id": str(next(_IDS)), "phase": "both", "root": bytes(32)} | start
    start = StartRequest(prompt=array("I", prompt).tobytes(), outputs={}, sampling=sampling, **start)
    return Sequence(pool, start, shared or Prompt(start.root, start.prompt, BLOCK), 0, output)


def _first_visible(kind, position):
    return max(0, position - kind.window + 1) if kind.window else 0


def expected(kinds, prompt, num_tokens):
    tokens, values = list(prompt), []
    for position in range(len(prompt) + num_tokens - 1):
        seen = [
            tuple(values[_first_visible(kind, position) : position]) if kind.divisible else (values or [0])[-1]
            for kind in kinds
        ]
        values.append(hash((tokens[position], position, *seen)))
        if position == len(tokens) - 1:
            tokens.append(values[-1] % VOCAB_SIZE)
    return tokens[len(prompt) :]


class ToyRunner:
    dtype = weights = "toy"
    vocab_size = VOCAB_SIZE
    max_model_len = 10_000

    def __init__(self, kinds, num_pages):
        self.kinds, self.num_pages = kinds, num_pages
        self.pages = [[None] * BLOCK for _ in range(num_pages)]
        self.num_computed = 0

    def run(self, step):
        for source, target in step.copies:
            self.pages[target] = self.pages[source].copy()
        return [self._run(span) for span in step.spans]

    shared = None

    def block_bytes(self, kind):
        return 0

    def read_block(self, kind, pages, num_tokens):
        return msgspec.json.encode(self.pages[pages[0]][: num_tokens if self.kinds[kind].divisible else 1])

    def write_block(self, kind, pages, data):
        for page in pages:
            self.pages[page] = (msgspec.json.decode(data) + [None] * BLOCK)[:BLOCK]

    def _run(self, span):
        scores = []
        for position, token in enumerate(span.token_ids, span.start):
            seen = [
                tuple(
                    self._read(table[at // BLOCK], at % BLOCK) for at in range(_first_visible(kind, position), position)
                )
                if kind.divisible
                else position and self._read(table[-1], 0)
                for kind, table in zip(self.kinds, span.tables, strict=True)
            ]
            value = hash((token, position, *seen))
            for kind, table in zip(self.kinds, span.tables, strict=True):
                row, slot = (position // BLOCK, position % BLOCK) if kind.divisible else (-1, 0)
                for page in table[row]:
                    self.pages[page][slot] = value
            scores.append(Logprobs(float(position), []))
        self.num_computed += len(span.token_ids)
        return Result(value % VOCAB_SIZE if span.draw else None, scores=scores[: len(span.targets)])

    def _read(self, pages, slot):
        (value,) = {self.pages[page][slot] for page in pages}
        assert value is not None, "read a page that was freed or never written"
        return value
