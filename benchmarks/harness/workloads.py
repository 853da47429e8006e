"""The shapes of traffic, and how one is played against a server."""

import asyncio
from collections.abc import Callable

from msgspec import Struct, structs

from benchmarks.harness.client import Client, Reply
from benchmarks.harness.prose import Prose

_CHUNKS_BETWEEN_INTRUDERS = 32


class Workload(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Lengths count the messages' text. The chat template adds a few tokens to each."""

    headline: str  # the figure that sides are compared by
    conversations: int
    clients: int  # How many conversations are under way at a time.
    prompt_tokens: int  # The length of each turn's message.
    output_tokens: int
    turns: int = 1
    system_tokens: int = 0  # The system prompt is shared by all conversations, and is new in each round.
    opening_tokens: int = 0  # Extra tokens in each conversation's first message.
    # Whether the history holds prepared prose in place of the server's replies, which from simulated workers are noise.
    scripted_replies: bool = False
    intruders: int = 0  # one-token requests with long prompts, which arrive while the conversations generate
    intruder_tokens: int = 2000

    def warm_up(self) -> "Workload":
        """A smaller workload that still reaches the same code in the server."""
        return structs.replace(
            self,
            conversations=min(self.conversations, self.clients, 4),
            turns=min(self.turns, 2),
            output_tokens=min(self.output_tokens, 8),
            intruders=min(self.intruders, 1),
        )


_OUTPUT, _CPU = "output_tokens_per_s", "cpu_ms_per_request"
WORKLOADS = {
    # For engines.
    "agent": Workload(
        headline=_OUTPUT, conversations=8, clients=8, turns=4, system_tokens=1500, prompt_tokens=150, output_tokens=48
    ),
    "batch": Workload(headline=_OUTPUT, conversations=32, clients=16, prompt_tokens=256, output_tokens=128),
    "prefill": Workload(
        headline="prompt_tokens_per_s", conversations=4, clients=1, prompt_tokens=2048, output_tokens=1
    ),
    "single": Workload(headline=_OUTPUT, conversations=3, clients=1, prompt_tokens=128, output_tokens=128),
    "mixed": Workload(
        headline="gap_p99_ms", conversations=4, clients=4, prompt_tokens=128, output_tokens=192, intruders=4
    ),
    # For a few layers of a large model, on which the workloads above would take minutes.
    "wide-single": Workload(headline=_OUTPUT, conversations=1, clients=1, prompt_tokens=20, output_tokens=72),
    "wide-prefill": Workload(
        headline="prompt_tokens_per_s", conversations=1, clients=1, prompt_tokens=800, output_tokens=1
    ),
    "wide-agent": Workload(
        headline=_OUTPUT, conversations=7, clients=7, turns=2, system_tokens=550, prompt_tokens=70, output_tokens=28
    ),
    # For routers, over simulated workers.
    "short": Workload(headline=_CPU, conversations=2048, clients=32, prompt_tokens=100, output_tokens=16),
    "history": Workload(
        headline=_CPU,
        conversations=32,
        clients=32,
        turns=12,
        opening_tokens=1516,
        prompt_tokens=484,
        output_tokens=16,
        scripted_replies=True,
    ),
    "cold": Workload(headline=_CPU, conversations=192, clients=8, prompt_tokens=7000, output_tokens=1),
    "stream": Workload(headline="cpu_us_per_token", conversations=64, clients=32, prompt_tokens=100, output_tokens=512),
}


class _Turn(Struct):
    prompt: str
    scripted_reply: str


class Script:
    """One round's text. It is written before the clock starts, and every side is sent the same."""

    def __init__(self, workload: Workload, prose: Prose) -> None:
        self._workload = workload
        self._system = prose.write(workload.system_tokens)
        self._intruders = [prose.write(workload.intruder_tokens) for _ in range(workload.intruders)]
        self._conversations = [
            [
                _Turn(
                    prose.write(workload.prompt_tokens + (0 if turn else workload.opening_tokens)),
                    prose.write(workload.output_tokens if workload.scripted_replies else 0),
                )
                for turn in range(workload.turns)
            ]
            for _ in range(workload.conversations)
        ]

    async def play(self, client: Client) -> list[Reply]:
        replies: list[Reply] = []
        waiting = iter(self._conversations)
        # Intruders are paced by the first client's stream and not by the clock, so every side gets equally many.
        chunks = asyncio.Semaphore(0)

        async def talk(on_text: Callable[[], None]) -> None:
            for turns in waiting:
                replies.extend(await self._play_conversation(client, turns, on_text))

        async def lead() -> None:
            await talk(chunks.release)
            for _ in range(_CHUNKS_BETWEEN_INTRUDERS * len(self._intruders)):
                chunks.release()  # This lets any remaining intruders go.

        async def intrude(prompt: str) -> None:
            messages, num_tokens = [{"role": "user", "content": prompt}], self._workload.intruder_tokens
            replies.append(await client.chat(messages, min_prompt_tokens=num_tokens, output_tokens=1))

        async with asyncio.TaskGroup() as group:
            group.create_task(lead())
            for _ in range(self._workload.clients - 1):
                group.create_task(talk(lambda: None))
            for prompt in self._intruders:
                for _ in range(_CHUNKS_BETWEEN_INTRUDERS):
                    await chunks.acquire()
                group.create_task(intrude(prompt))
        return replies

    async def _play_conversation(self, client: Client, turns: list[_Turn], on_text: Callable[[], None]) -> list[Reply]:
        shape, replies = self._workload, []
        messages = [{"role": "system", "content": self._system}] if self._system else []
        for number, turn in enumerate(turns, start=1):
            messages.append({"role": "user", "content": turn.prompt})
            reply = await client.chat(
                messages,
                min_prompt_tokens=shape.system_tokens + shape.opening_tokens + number * shape.prompt_tokens,
                output_tokens=shape.output_tokens,
                on_text=on_text,
            )
            messages.append({"role": "assistant", "content": turn.scripted_reply or reply.text})
            replies.append(reply)
        return replies
