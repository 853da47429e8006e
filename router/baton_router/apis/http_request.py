"""One HTTP request and its reply: reads the body, and sends the output whole or as server-sent events."""

import asyncio
import logging
import traceback
from typing import Any, Protocol, TypeVar

import msgspec
from aiohttp import web

from baton_router import metrics
from baton_router.aiohttp_internals import EventStream
from baton_router.intake import body
from baton_router.intake.service import IntakeService, RequestInfo
from baton_router.output.request_output import Delta, RequestOutput
from baton_shared.errors import GuardError, RequestError
from baton_shared.request_log import log_request, milliseconds

T = TypeVar("T")

logger = logging.getLogger(__name__)

_encode = msgspec.json.Encoder().encode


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


class HttpRequest:
    """A request as an API's handler gets it. It also collects the reply's headers and what the log needs."""

    def __init__(self, raw: web.Request, service: IntakeService, info: RequestInfo) -> None:
        self.raw = raw
        self.service = service
        self.info = info
        self.headers = {"x-request-id": info.id}
        self.output: RequestOutput | None = None
        self.error: RequestError | None = None

    async def read(self, schema: type[T]) -> T:
        data = await body.receive(self.raw)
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
        return self.respond(await reply.whole(totals))

    def as_request_error(self, error: Exception) -> RequestError:
        """Record the error that ends this request. An unexpected exception is logged, and becomes a 500."""
        if not isinstance(error, RequestError):
            # An exception's own message may quote the prompt, which must not reach the log.
            stack = "".join(traceback.format_tb(error.__traceback__))
            logger.error("Request %s failed with %s:\n%s", self.info.id, type(error).__name__, stack)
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
        except Exception as error:
            if not response.prepared:
                raise
            last = reply.failure(self.as_request_error(error))
        try:
            await self._open(response, output)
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
                    await response.write(reply.keep_alive())
            await response.wait_for_client()  # this must stay outside the timer

    async def _open(self, response: EventStream, output: RequestOutput) -> None:
        if not response.prepared:
            self._name_workers(output)
            response.headers.update(self.headers)
            await response.prepare(self.raw)

    def _name_workers(self, output: RequestOutput) -> None:
        self.headers["x-baton-context-worker"] = output.dispatched_requests[0].context_worker
        self.headers["x-baton-generation-worker"] = output.dispatched_requests[0].generation_worker
