"""One HTTP request and its reply: reads the body, and sends the output whole or as server-sent events."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import msgspec
from aiohttp import web

from baton_router import metrics
from baton_router.aiohttp_internals import EventStream
from baton_router.clients.deadlines import receive_within
from baton_router.clients.open_requests import OpenRequest, OpenRequests
from baton_router.intake import body
from baton_router.intake.service import IntakeService, RequestInfo
from baton_router.intake.threads import run_in_thread
from baton_router.output.request_output import Delta, RequestOutput
from baton_shared.errors import GuardError, RequestError
from baton_shared.logs.privacy import describe_error
from baton_shared.logs.request_log import log_request, milliseconds

T = TypeVar("T")

logger = logging.getLogger(__name__)

_encode = msgspec.json.Encoder().encode

_SLICE_BYTES = 256 * 1024
_READER_GRACE_SECONDS = 1.0  # Even a quick client makes the router wait this long for a large reply.
_BYTES_PER_TOKEN = 128  # about what a token takes while it waits in the router, and so does each of its logprobs


class Reply(Protocol):
    """Formats one request's output for one API."""

    async def whole(self, totals: list[Delta]) -> object:
        """The body of a reply that is not streamed. `totals` has one delta for each choice, with all of its output."""

    def step(self, deltas: list[Delta]) -> bytes:
        """The events for one engine step. The first call also returns the events that open the stream."""

    async def end(self) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def failure(self, error: RequestError) -> bytes:
        """The events that end a stream after an error, in a form that makes the API's client raise."""


def data_event(data: object) -> bytes:
    return b"data: %b\n\n" % _encode(data)


def named_event(data: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), _encode(data))


def json_response(data: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=_encode(data), status=status, headers=headers, content_type="application/json")


def is_large(response: web.Response) -> bool:
    return isinstance(response.body, bytes) and len(response.body) > _SLICE_BYTES


class HttpRequest:
    """A request as an API's handler gets it. It also collects the reply's headers and what the log needs."""

    def __init__(
        self, raw: web.Request, service: IntakeService, info: RequestInfo, open_requests: OpenRequests
    ) -> None:
        self.raw = raw
        self.service = service
        self.info = info
        self.headers = {"x-request-id": info.id}
        self.output: RequestOutput | None = None
        self.error: RequestError | None = None
        self.admitted: OpenRequest | None = None  # set once the tenant is known
        self._open_requests = open_requests

    async def read(self, schema: type[T]) -> T:
        if self.raw.content.is_eof():  # most bodies arrive with their headers, and need no timer
            data = await body.receive(self.raw)
        else:
            with self._waiting_for_client(lambda: self.raw.content.total_bytes, grace_seconds=0):
                data = await receive_within(self.raw, self.service.settings.client_timeout_seconds)
        self.info.num_bytes = len(data)
        return await self.info.compute(body.decode, data, schema)

    def respond(self, data: object) -> web.Response:
        return json_response(data, headers=self.headers)

    async def deliver(self, output: RequestOutput, reply: Reply, *, stream: bool | None) -> web.StreamResponse:
        """Send the output to the client. It is always closed afterwards, even if a disconnect cancels this task."""
        self.output = output
        try:
            if stream:
                return await self._stream(output, reply)
            totals = await output.whole()
        finally:
            output.close()
        self._name_workers(output)
        whole = await reply.whole(totals)
        if output.rendered_requests[0].sampling.num_logprobs is None:
            return self.respond(whole)
        data = await run_in_thread(self.info.tenant, b"".join, _encode_in_pieces(whole))  # it may be tens of megabytes
        return web.Response(body=data, headers=self.headers, content_type="application/json")

    async def send_in_slices(self, whole: web.Response) -> web.StreamResponse:
        """Send a large reply at the client's pace. Until it has been read, it counts against the tenant."""
        data = memoryview(cast(bytes, whole.body))
        response = web.StreamResponse(status=whole.status, headers=whole.headers)
        response.content_length = len(data)
        with self._waiting_for_client(lambda: len(data)), suppress(ConnectionError):
            await response.prepare(self.raw)
            for start in range(0, len(data), _SLICE_BYTES):
                await response.write(data[start : start + _SLICE_BYTES])
        return response

    def as_request_error(self, error: BaseException) -> RequestError:
        """Record the error that ends this request. An unexpected exception is logged, and becomes a 500.

        A cancellation is raised again if it means that the client has hung up, since nobody is left to tell.
        """
        if isinstance(error, asyncio.CancelledError):
            if not (self.admitted and self.admitted.ending):
                raise error
            self.admitted.task.uncancel()
            error = self.admitted.ending
        elif not isinstance(error, RequestError):
            logger.error("Request %s failed:\n%s", self.info.id, describe_error(error))
            error = RequestError(f"The router failed. Its log has the cause, under {self.info.id}.", status=500)
        self.error = error
        return error

    def record(self, route: str, status: int) -> None:
        """Count and log the request. A stream that failed after its headers counts with its error's status."""
        info, error = self.info, self.error
        status = error.status if error else status
        metrics.replies(route, status).inc()
        fields: dict[str, object] = {"id": info.id, "caller_id": info.caller_id, "route": route, "status": status}
        if isinstance(error, GuardError):
            metrics.GUARD_REFUSALS.inc()
        if info.render_seconds is not None:
            metrics.STAGES["render"].observe(info.render_seconds)
            fields["render_ms"] = milliseconds(info.render_seconds)
        log_request(fields | self.output.dispatched_requests[0].log_fields() if self.output else fields)

    async def _stream(self, output: RequestOutput, reply: Reply) -> web.StreamResponse:
        # Headers wait for the first token or keep-alive, so that until then a failure has its own HTTP status.
        response = EventStream(self.raw)
        try:
            last = await self._write_steps(response, output, reply)
            last += await reply.end()
        except ConnectionError:
            return response
        except BaseException as error:
            if not response.prepared or response.is_buffer_full():
                raise
            last = reply.failure(self.as_request_error(error))
        try:
            await self._open(response, output)
            if len(last) <= _SLICE_BYTES:
                await response.write_eof(last)
            else:
                with self._waiting_for_client(lambda: len(last)):
                    await response.write_eof(last)
        except ConnectionError:
            pass
        return response

    async def _write_steps(self, response: EventStream, output: RequestOutput, reply: Reply) -> bytes:
        """Write each step's events as soon as they exist.

        The last step's events are returned instead, so that they are sent in one write with the end of the stream.
        """
        while True:
            silent = True
            # One timer covers all the steps of a keep-alive interval, because a timer for each step would cost more
            # than handling the step's token.
            try:
                async with asyncio.timeout(self.service.settings.keep_alive_seconds):
                    while True:
                        events = reply.step(await output.deltas())
                        if not output.num_open:
                            return events
                        if events:
                            silent = False
                            if not response.prepared:
                                await self._open(response, output)
                            await response.write_without_waiting(events)
                            if response.is_buffer_full():
                                break
            except TimeoutError:
                if silent:
                    await self._open(response, output)
                    await response.write_without_waiting(reply.keep_alive())
            if response.is_buffer_full():
                with self._waiting_for_client(partial(_max_backlog_bytes, response, output)):
                    await response.wait_for_client()  # this must stay outside the timer

    def _waiting_for_client(
        self, num_bytes: Callable[[], int], grace_seconds: float = _READER_GRACE_SECONDS
    ) -> AbstractContextManager[None]:
        assert self.admitted
        return self._open_requests.waiting_for_client(self.admitted, num_bytes, grace_seconds)

    async def _open(self, response: EventStream, output: RequestOutput) -> None:
        if not response.prepared:
            self._name_workers(output)
            response.headers.update(self.headers)
            await response.prepare(self.raw)

    def _name_workers(self, output: RequestOutput) -> None:
        self.headers["x-baton-context-worker"] = output.dispatched_requests[0].context_worker
        self.headers["x-baton-generation-worker"] = output.dispatched_requests[0].generation_worker


def _encode_in_pieces(data: object) -> Iterator[bytes]:
    """The JSON of `data`. One call of the encoder would hold the GIL until it had copied all of it."""
    if isinstance(data, dict) and data:
        for index, (key, value) in enumerate(data.items()):
            yield b"%b%b:" % (b"," if index else b"{", _encode(key))
            yield from _encode_in_pieces(value)
        yield b"}"
    elif isinstance(data, list) and data:
        for index, value in enumerate(data):
            yield b"," if index else b"["
            yield from _encode_in_pieces(value)
        yield b"]"
    else:
        yield _encode(data)


def _max_backlog_bytes(response: EventStream, output: RequestOutput) -> int:
    """The most that a stream can come to hold if its client reads no more, since its workers go on generating."""
    samplings = [rendered.sampling for rendered in output.rendered_requests]
    num_tokens = sum(each.max_tokens * each.num_choices for each in samplings) - output.num_output_tokens
    return response.num_unsent_bytes() + num_tokens * (1 + (samplings[0].num_logprobs or 0)) * _BYTES_PER_TOKEN
