"""Renders a parsed request, has it dispatched to workers, and sets up the reading of its output."""

import asyncio
import time
from array import array
from collections.abc import Callable
from contextlib import ExitStack
from typing import ParamSpec, Protocol, TypeVar

from msgspec import Struct

from baton_router.dispatch.interface import DispatchedRequest, RenderedRequest
from baton_router.intake.request import (
    Conversation,
    ParsedRequest,
    RawPrompts,
    check_token_ids,
)
from baton_router.intake.sampling import ModelDefaults, resolve_sampling
from baton_router.output.detokenizer import Detokenizer, TokenTexts
from baton_router.output.plan import ReplyPlan
from baton_router.output.request_output import ChoiceReader, RequestOutput
from baton_router.output.stops import StopStrings
from baton_router.settings import RouterSettings
from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import PromptTooLongError, RequestError
from baton_shared.rendering.chat import Chat
from baton_shared.rendering.guard import merge_controls
from baton_shared.rendering.renderer import Renderer

P = ParamSpec("P")
T = TypeVar("T")
_Rendered = tuple[Chat | None, list["array[int]"]]

# Up to this size, rendering delays other streams by a few milliseconds at most, and a thread would only add cost.
_MAX_INLINE_BYTES = 48 * 1024
_MAX_INLINE_BYTES_IF_SLOW = 8 * 1024  # without fastokens, tokenizing takes about 0.5 ms a KB
_MAX_INLINE_MESSAGES = 100  # some templates take quadratic time in their number

# The length limit of a model whose config states none. It applies until a worker reports its own limit.
_NO_LIMIT = 2**31 - 1


class RequestDispatcher(Protocol):
    """The part of the dispatcher that intake uses."""

    @property
    def max_model_len(self) -> int | None: ...

    async def start(self, rendered: RenderedRequest) -> DispatchedRequest: ...


class RequestInfo(Struct):
    """What is known of a request besides its content."""

    id: str  # minted by the router
    caller_id: str | None = None
    tenant: str = ""
    num_bytes: int = 0  # the size of its input
    render_seconds: float | None = None

    async def compute(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `work`, whose cost grows with the input. For a large input it runs in a thread, off the event loop."""
        if self.num_bytes > _MAX_INLINE_BYTES:
            return await asyncio.to_thread(work, *args, **kwargs)
        return work(*args, **kwargs)


def chat_of(source: Conversation, settings: RouterSettings) -> Chat:
    """Make the renderer's input, by merging the request's template controls with the operator's defaults."""
    controls = merge_controls(
        requested=source.requested,
        injected=source.injected,
        defaults=settings.default_chat_template_kwargs,
        template=source.template,
        has_tools=bool(source.tools),
        allow_unused=settings.allow_unused_chat_template_kwargs,
    )
    return Chat(messages=source.messages, tools=source.tools, controls=controls, now=time.time())


class IntakeService:
    """What all the APIs share: the model's names and limits, its renderer, and the way to start a request."""

    def __init__(
        self, settings: RouterSettings, checkpoint: Checkpoint, renderer: Renderer, dispatcher: RequestDispatcher
    ) -> None:
        self.settings = settings
        self.renderer = renderer
        self.vocabulary = TokenTexts(renderer.tokenizer)
        self.model_names = [name for name in settings.served_model_name if name != "*"] or [settings.model]
        self._defaults = ModelDefaults.of(checkpoint)
        self._max_positions = checkpoint.max_positions
        self._dispatcher = dispatcher

    @property
    def max_model_len(self) -> int:
        return self._dispatcher.max_model_len or self._max_positions or _NO_LIMIT

    def served_name(self, name: str | None) -> str:
        """The name to put in the reply to a request for the model `name`."""
        if not name:
            return self.model_names[0]
        if name in self.model_names or "*" in self.settings.served_model_name:
            return name
        raise RequestError(
            f"The model {name!r} is not served here. Use {' or '.join(map(repr, self.model_names))}.",
            status=404,
            param="model",
            code="model_not_found",
        )

    async def render(self, source: Conversation | RawPrompts, info: RequestInfo, cache_salt: str | None) -> _Rendered:
        """Return the chat, if there is one, and each prompt's token ids. The routes that count tokens use this too."""
        max_bytes = _MAX_INLINE_BYTES if self.renderer.has_fast_tokenizer else _MAX_INLINE_BYTES_IF_SLOW
        num_messages = len(source.messages) if isinstance(source, Conversation) else 0
        if info.num_bytes > max_bytes or num_messages > _MAX_INLINE_MESSAGES:
            return await asyncio.to_thread(self._render, source, info.tenant, cache_salt)
        return self._render(source, info.tenant, cache_salt)

    async def start(self, request: ParsedRequest, info: RequestInfo) -> RequestOutput:
        """Render and dispatch a request, and return once workers have admitted all of its prompts.

        Everything that can make the request invalid is checked before any prompt is dispatched.
        """
        options = request.options
        check_token_ids(options.logit_bias, self.renderer.vocab_size, "logit_bias")
        check_token_ids(options.stop_token_ids, self.renderer.vocab_size, "stop_token_ids")
        began = time.perf_counter()
        chat, prompts = await self.render(request.source, info, options.cache_salt)
        info.render_seconds = time.perf_counter() - began
        rooms = [self._room_after(prompt) for prompt in prompts]
        template = self.renderer.template_source(chat.controls) if chat else ""
        plan = ReplyPlan(request.constraints, self.renderer.tokenizer, template, chat, prompts[0])
        grammar = await asyncio.to_thread(plan.grammar) if plan.constrained else None
        rendered_requests = [
            RenderedRequest(
                id=f"{info.id}-{index}" if index else info.id,
                prompt=prompt,
                sampling=resolve_sampling(request, self._defaults, rooms[index], grammar, None),
                chat=chat,
                caller_id=info.caller_id,
                tenant=info.tenant,
                cache_salt=options.cache_salt or "",
                priority=options.priority or 0,
            )
            for index, prompt in enumerate(prompts)
        ]
        choices = [
            self._choice(request, rendered, plan) for rendered in rendered_requests for _ in range(request.num_choices)
        ]
        with ExitStack() as undo:
            dispatched_requests = []
            for rendered in rendered_requests:
                dispatched_requests.append(await self._dispatcher.start(rendered))
                undo.callback(dispatched_requests[-1].close)
            undo.pop_all()
        return RequestOutput(rendered_requests, dispatched_requests, choices)

    def _render(self, source: Conversation | RawPrompts, tenant: str, cache_salt: str | None) -> _Rendered:
        if isinstance(source, RawPrompts):
            return None, [self._encode(prompt, source.add_special_tokens) for prompt in source.prompts]
        chat = chat_of(source, self.settings)
        return chat, [self.renderer.render(chat, f"{tenant}\0{cache_salt or ''}")]

    def _encode(self, prompt: str | list[int], add_special_tokens: bool) -> "array[int]":
        if isinstance(prompt, str):
            return self.renderer.encode(prompt, add_special_tokens)
        check_token_ids(prompt, self.renderer.vocab_size, "prompt")
        return array("I", prompt)

    def _room_after(self, prompt: "array[int]") -> int:
        """How many tokens can be generated after this prompt. Refuses a prompt that is empty or leaves no room."""
        if not prompt:
            raise RequestError("The prompt is empty. Send at least one token.", param="prompt")
        if len(prompt) >= self.max_model_len:
            raise PromptTooLongError(len(prompt), self.max_model_len)
        return self.max_model_len - len(prompt)

    def _choice(self, request: ParsedRequest, rendered: RenderedRequest, plan: ReplyPlan) -> ChoiceReader:
        continues = rendered.chat is None or bool(rendered.chat.controls.values.get("continue_final_message"))
        stops = [stop for stop in request.stops if stop]
        return ChoiceReader(
            Detokenizer(self.vocabulary, self.renderer.special_ids, plan.kept_ids, continues=continues),
            StopStrings(stops) if stops else None,
            plan.parser(),
            plan.kept_ids,
            rendered.sampling.min_tokens,
        )
