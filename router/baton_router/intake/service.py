"""Renders a parsed request, has it dispatched to workers, and sets up the reading of its output."""

import threading
import time
from array import array
from collections.abc import Callable, Sequence
from typing import ParamSpec, Protocol, TypeVar

from msgspec import Struct

from baton_router.dispatch.interface import DispatchedRequest, RenderedRequest
from baton_router.intake import limits
from baton_router.intake.request import (
    Conversation,
    ParsedRequest,
    RawPrompts,
    check_token_ids,
)
from baton_router.intake.sampling import ModelDefaults, resolve_sampling
from baton_router.intake.threads import run_in_thread
from baton_router.output.detokenizer import TokenTexts
from baton_router.output.plan import ReplyPlan
from baton_router.output.request_output import ChoiceReader, RequestOutput
from baton_router.settings import RouterSettings
from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import PromptTooLongError, RequestError
from baton_shared.rendering.chat import Chat
from baton_shared.rendering.guard import merge_controls
from baton_shared.rendering.renderer import Renderer

P = ParamSpec("P")
T = TypeVar("T")
OutputType = Callable[[Sequence[RenderedRequest], Sequence[DispatchedRequest], Sequence[ChoiceReader]], RequestOutput]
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
            return await run_in_thread(self.tenant, work, *args, **kwargs)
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

    @property
    def max_counted_tokens(self) -> int:
        """The limit of the routes that only count or convert tokens. Clients count prompts that do not fit, too."""
        return max(limits.MAX_COUNTED_TOKENS, self.max_model_len)

    async def tokenize(
        self, source: Conversation | RawPrompts, info: RequestInfo, cache_salt: str | None
    ) -> "array[int]":
        """The token ids of one prompt, for the routes that count tokens."""
        try:
            _, (token_ids,) = await self._render(source, info, cache_salt, self.max_counted_tokens)
        except PromptTooLongError as error:
            message = f"The input has more than {self.max_counted_tokens} tokens. Count it in parts."
            raise RequestError(message, param=error.param, code=error.code) from error
        return token_ids

    def text_of(self, token_ids: list[int]) -> str:
        """Decode token ids, special tokens included. Unlike `decode`, `decode_batch` releases the GIL."""
        return str(self.renderer.tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0])

    async def start(
        self, request: ParsedRequest, info: RequestInfo, output_type: OutputType = RequestOutput
    ) -> RequestOutput:
        """Render and dispatch a request, and return once workers have admitted all of its prompts.

        Everything that can make the request invalid is checked before any prompt is dispatched.
        """
        options = request.options
        request.stops = request.stops or self._defaults.stop_strings
        num_prompts = len(request.source.prompts) if isinstance(request.source, RawPrompts) else 1
        if options.logit_bias:
            limits.check_biases(request, num_prompts)
            await info.compute(check_token_ids, options.logit_bias, self.renderer.vocab_size, "logit_bias")
        if options.stop_token_ids:
            check_token_ids(options.stop_token_ids, self.renderer.vocab_size, "stop_token_ids")
        began = time.perf_counter()
        chat, prompts = await self._render(request.source, info, options.cache_salt, self.max_model_len)
        info.render_seconds = time.perf_counter() - began
        rooms = [limits.room_for_logprobs(request, num_prompts, self._room_after(prompt)) for prompt in prompts]
        limits.check_listed_prompts(request, prompts)
        template = self.renderer.template_source(chat.controls) if chat else ""
        plan = ReplyPlan(request.constraints, self.renderer.tokenizer, template, chat, prompts[0])
        grammar = await run_in_thread(info.tenant, plan.grammar) if plan.constrained else None
        budget = plan.reasoning_budget()
        rendered_requests = [
            RenderedRequest(
                id=f"{info.id}-{index}" if index else info.id,
                prompt=prompt,
                sampling=resolve_sampling(request, self._defaults, rooms[index], grammar, budget),
                chat=chat,
                caller_id=info.caller_id,
                tenant=info.tenant,
                cache_salt=options.cache_salt or "",
                priority=options.priority or 0,
            )
            for index, prompt in enumerate(prompts)
        ]
        choices = [
            plan.reader(request, rendered, self.vocabulary, self.renderer.special_ids)
            for rendered in rendered_requests
            for _ in range(request.num_choices)
        ]
        return output_type(rendered_requests, await self._dispatch_all(rendered_requests), choices)

    async def _dispatch_all(self, rendered_requests: list[RenderedRequest]) -> list[DispatchedRequest]:
        """If one request is refused, those before it are closed."""
        dispatched_requests = []
        try:
            for rendered in rendered_requests:
                dispatched_requests.append(await self._dispatcher.start(rendered))
        except BaseException:
            for dispatched in reversed(dispatched_requests):
                dispatched.close()
            raise
        return dispatched_requests

    async def _render(
        self, source: Conversation | RawPrompts, info: RequestInfo, cache_salt: str | None, max_tokens: int
    ) -> _Rendered:
        """Return the chat, if there is one, and each prompt's token ids.

        The work stops as soon as a prompt is known to have more than `max_tokens`, or the client hangs up.
        """
        max_bytes = _MAX_INLINE_BYTES if self.renderer.has_fast_tokenizer else _MAX_INLINE_BYTES_IF_SLOW
        num_messages = len(source.messages) if isinstance(source, Conversation) else 0
        cache_key = f"{info.tenant}\0{cache_salt or ''}"
        if info.num_bytes <= max_bytes and num_messages <= _MAX_INLINE_MESSAGES:
            return self._render_now(source, cache_key, max_tokens, None)
        abandoned = threading.Event()
        try:
            return await run_in_thread(info.tenant, self._render_now, source, cache_key, max_tokens, abandoned.is_set)
        finally:
            abandoned.set()

    def _render_now(
        self,
        source: Conversation | RawPrompts,
        cache_key: str,
        max_tokens: int,
        is_cancelled: Callable[[], bool] | None,
    ) -> _Rendered:
        if isinstance(source, Conversation):
            chat = chat_of(source, self.settings)
            return chat, [self.renderer.render(chat, cache_key, max_tokens=max_tokens, is_cancelled=is_cancelled)]
        return None, [
            self.renderer.encode(prompt, source.add_special_tokens, max_tokens=max_tokens, is_cancelled=is_cancelled)
            if isinstance(prompt, str)
            else self._checked_ids(prompt, max_tokens)
            for prompt in source.prompts
        ]

    def _checked_ids(self, prompt: list[int], max_tokens: int) -> "array[int]":
        if len(prompt) > max_tokens:
            raise PromptTooLongError(len(prompt), max_tokens)
        check_token_ids(prompt, self.renderer.vocab_size, "prompt")
        return array("I", prompt)

    def _room_after(self, prompt: "array[int]") -> int:
        """How many tokens can be generated after this prompt. Refuses a prompt that is empty or leaves no room."""
        if not prompt:
            raise RequestError("The prompt is empty. Send at least one token.", param="prompt")
        room = self.max_model_len - len(prompt)
        if room <= 0:
            raise PromptTooLongError(len(prompt), self.max_model_len)
        return room
