"""A request from its arrival to its last token on this worker."""

import asyncio

from baton_shared import clock
from baton_shared.block_keys import TOKEN_BYTES
from baton_shared.logs.request_log import log_request, milliseconds
from baton_shared.sampling import Logprobs
from baton_shared.wire.messages import Reuse, StartRequest, TokenOutput
from baton_worker.engine.masks import RequestGrammar
from baton_worker.engine.sequence import Sequence
from baton_worker.relay.outbox import Outbox


class EngineRequest:
    def __init__(self, start: StartRequest, outbox: Outbox) -> None:
        self.start = start
        self.outbox = outbox
        self.choices = set(start.outputs)  # The choices that have not ended.
        self.sequences: dict[int, Sequence] = {}  # One for each open choice, once the request is submitted.
        self.grammar: RequestGrammar | None = None
        self.may_commit = True  # Whether its blocks may enter the cache. A reset of the cache ends that.
        self.preparation: asyncio.Task[None] | None = None
        self.prefetch: asyncio.Task[None] | None = None

        self.waiting_since = self._arrived = clock.now()
        self.queue_seconds: float | None = None  # It is set when the first sequence is admitted.
        self.transfer_seconds = 0.0
        self._reuse: Reuse | None = None  # The first report. Its count of cached tokens is kept up to date.
        self._num_output_tokens = 0

    def report(self, sequence: Sequence, logprobs: Logprobs | None) -> TokenOutput:
        """Send the router a sequence's new token, and before it any change in how much of the prompt was reused."""
        request_id, num_cached = self.start.request_id, sequence.num_cached_tokens
        if self._reuse is None:
            num_pulled = max(0, num_cached - sequence.num_local)
            self._reuse = Reuse(
                request_id, num_cached, num_pulled, self.queue_seconds or 0.0, self.transfer_seconds, sequence.scores
            )
            self.outbox.notify(self._reuse)
        elif num_cached < self._reuse.num_cached_tokens:
            self._reuse.num_cached_tokens = num_cached
            self.outbox.notify(Reuse(request_id, num_cached))
        token_id = sequence.token_ids.output[-1]
        output = TokenOutput(request_id, sequence.choice, token_id, sequence.finish_reason(), logprobs)
        self.outbox.output(output)
        self._num_output_tokens += 1
        return output

    def end_prefetch(self) -> None:
        if self.prefetch:
            self.prefetch.cancel()

    def end(self) -> None:
        if self.preparation:
            self.preparation.cancel()
        self.end_prefetch()
        log_request(
            {
                "id": self.start.request_id,
                "caller_id": self.start.caller_id,
                "phase": self.start.phase,
                "total_ms": milliseconds(clock.now() - self._arrived),
                "queue_ms": milliseconds(self.queue_seconds or 0.0),
                "transfer_ms": milliseconds(self.transfer_seconds),
                "prompt_tokens": len(self.start.prompt) // TOKEN_BYTES,
                "cached_tokens": self._reuse and self._reuse.num_cached_tokens,
                "peer_tokens": self._reuse and self._reuse.num_pulled_tokens,
                "output_tokens": self._num_output_tokens,
            }
        )
