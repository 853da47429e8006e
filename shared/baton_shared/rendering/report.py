"""What `baton render` shows about a chat: its prompt, and whether the next request could reuse its KV cache."""

from typing import Any

import msgspec
from msgspec import Struct

from baton_shared.errors import RequestError
from baton_shared.rendering.chat import Chat
from baton_shared.rendering.renderer import Renderer

_EXCERPT_TOKENS = 16
_ANSWER = {"role": "assistant", "content": "An answer."}
_QUESTION = {"role": "user", "content": "Another question."}


class Divergence(Struct, frozen=True, kw_only=True):
    """Where the prompt with one more turn stops agreeing with this one."""

    num_kept_tokens: int
    before: str  # the last text that they share
    now: str
    then: str


class Report(Struct, frozen=True, kw_only=True):
    prompt: str
    num_tokens: int
    template: str
    controls: list[str]
    divergence: Divergence | None  # None if the next turn keeps every token
    next_turn_error: str | None  # why the template refused one more turn

    def summary(self) -> str:
        """Everything but the prompt, as lines of text."""
        lines = [
            f"Tokens:    {self.num_tokens}",
            f"Template:  {self.template}",
            f"Controls:  {', '.join(self.controls) or 'none'}",
        ]
        if self.next_turn_error:
            lines.append(f"Next turn: could not be rendered. {self.next_turn_error}")
        elif (split := self.divergence) is None:
            lines.append("Next turn: keeps every token.")
        else:
            lines += [
                f"Next turn: keeps {split.num_kept_tokens} of {self.num_tokens} tokens; the rest is computed again.",
                f"  after    {split.before!r}",
                f"  now      {split.now!r}",
                f"  then     {split.then!r}",
            ]
        return "\n".join(lines)


def report(renderer: Renderer, chat: Chat) -> Report:
    """Raises `RequestError` for a chat that a router would refuse."""
    ids = renderer.render(chat).tolist()
    divergence = next_turn_error = None
    try:
        divergence = _diverge(renderer, ids, renderer.render(_with_next_turn(chat)).tolist())
    except RequestError as error:
        next_turn_error = error.message
    return Report(
        prompt=renderer.render_text(chat),
        num_tokens=len(ids),
        template=renderer.template(chat.controls).name,
        controls=renderer.readable_controls(),
        divergence=divergence,
        next_turn_error=next_turn_error,
    )


def _with_next_turn(chat: Chat) -> Chat:
    values = chat.controls.values | {"continue_final_message": False, "add_generation_prompt": True}
    added: list[dict[str, Any]] = [_QUESTION] if chat.messages[-1]["role"] == "assistant" else [_ANSWER, _QUESTION]
    controls = msgspec.structs.replace(chat.controls, values=values)
    return msgspec.structs.replace(chat, messages=chat.messages + added, controls=controls)


def _diverge(renderer: Renderer, now: list[int], then: list[int]) -> Divergence | None:
    num_kept = next((index for index, token in enumerate(now) if then[index : index + 1] != [token]), None)
    if num_kept is None:
        return None
    return Divergence(
        num_kept_tokens=num_kept,
        before=renderer.decode(now[:num_kept][-_EXCERPT_TOKENS:]),
        now=renderer.decode(now[num_kept:][:_EXCERPT_TOKENS]),
        then=renderer.decode(then[num_kept:][:_EXCERPT_TOKENS]),
    )
