"""One HTTP request and its reply: reads the body, and delivers an answer whole or as server-sent events."""

import asyncio
import logging
import traceback
from typing import Any, Protocol, TypeVar, cast

import msgspec
from aiohttp import web
from aiohttp.http import StreamWriter

from baton_router import metrics
from baton_router.intake import body
from baton_router.intake.service import Call, Service
from baton_router.output.request_output import Answer, Delta
from baton_shared.errors import GuardError, RequestError
from baton_shared.request_log import log_request, milliseconds

T = TypeVar("T")

logger = logging.getLogger(__name__)

_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Reply(Protocol):
    """An API's format for one answer."""

    async def whole(self, totals: list[Delta]) -> object:
        """The unstreamed reply, from one delta for each choice."""

    def step(self, deltas: list[Delta]) -> bytes:
        """The events for one engine step, after any that open the stream."""

    async def end(self) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def failure(self, error: RequestError) -> bytes:
        """The events that end a stream which has begun, such that the API's client raises."""


def data_event(data: object) -> bytes:
    return b"data: %b\n\n" % _encode(data)


def named_event(data: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), _encode(data))


def json_response(data: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=_encode(data), status=status, headers=headers, content_type="application/json")


class _EventStream(web.StreamResponse):
    _send_headers_immediately = False  # they leave in one packet with the first events


class Exchange:
    def __init__(self, http: web.Request, service: Service, call: Call) -> None:
        self.http = http
        self.service = service
        self.call = call
        self.headers = {"x-request-id": call.id}
        self.answer: Answer | None = None
        self.error: RequestError | None = None

    async def read(self, schema: type[T]) -> T:
        data = await body.receive(self.http)
        self.call.num_bytes = len(data)
        return await self.call.compute(body.decode, data, schema)

    def respond(self, data: object) -> web.Response:
        return json_response(data, headers=self.headers)

    async def deliver(self, answer: Answer, reply: Reply, *, stream: bool | None) -> web.StreamResponse:
        """Closes the answer, also when a hang-up cancels this."""
        self.answer = answer
        try:
            if stream:
                return await self._stream(answer, reply)
            totals = await answer.whole()
        finally:
            answer.close()
        self._name_workers(answer)
        return self.respond(await reply.whole(totals))

    def as_request_error(self, error: Exception) -> RequestError:
        if not isinstance(error, RequestError):
            # An exception's own message may quote the prompt, which must not reach the log.
            stack = "".join(traceback.format_tb(error.__traceback__))
            logger.error("Request %s failed with %s:\n%s", self.call.id, type(error).__name__, stack)
            error = RequestError(f"The router failed. Its log has the cause, under {self.call.id}.", status=500)
        self.error = error
        return error

    def record(self, route: str, status: int) -> None:
        """Count and log the request. A stream that failed after its headers counts with its error's status."""
        call, error = self.call, self.error
        status = error.status if error else status
        metrics.replies(route, status).inc()
        fields: dict[str, object] = {"id": call.id, "caller_id": call.caller_id, "route": route, "status": status}
        if isinstance(error, GuardError):
            metrics.GUARD_REFUSALS.inc()
        if call.render_seconds is not None:
            metrics.STAGES["render"].observe(call.render_seconds)
            fields["render_ms"] = milliseconds(call.render_seconds)
        log_request(fields | self.answer.runs[0].log_fields() if self.answer else fields)

    async def _stream(self, answer: Answer, reply: Reply) -> web.StreamResponse:
        # Headers wait for the first token or keep-alive, so that until then a failure has its own HTTP status.
        response = _EventStream(headers=_STREAM_HEADERS)
        try:
            last = await self._write_steps(response, answer, reply)
            last += await reply.end()
        except ConnectionError:
            return response
        except Exception as error:
            if not response.prepared:
                raise
            last = reply.failure(self.as_request_error(error))
        try:
            await self._open(response, answer)
            await response.write_eof(last)
        except ConnectionError:
            pass
        return response

    async def _write_steps(self, response: web.StreamResponse, answer: Answer, reply: Reply) -> bytes:
        """Write each step's events at once. Those of the last step are returned, to leave with the stream's end."""
        writer = cast(StreamWriter, self.http.writer)
        while True:
            silent = True
            # One timer for all the steps of an interval: a timer for each would cost more than its token.
            try:
                async with asyncio.timeout(self.service.settings.keep_alive_seconds):
                    while True:
                        events = reply.step(await answer.deltas())
                        if not answer.num_open:
                            return events
                        if events:
                            silent = False
                            if not response.prepared:
                                await self._open(response, answer)
                            await writer.write(events, drain=False)
                            if writer.protocol.writing_paused:
                                break
            except TimeoutError:
                if silent:
                    await self._open(response, answer)
                    await response.write(reply.keep_alive())
            await writer.drain()  # outside the timer: once this wait is cancelled, aiohttp cancels the next one too

    async def _open(self, response: web.StreamResponse, answer: Answer) -> None:
        if not response.prepared:
            self._name_workers(answer)
            response.headers.update(self.headers)
            await response.prepare(self.http)

    def _name_workers(self, answer: Answer) -> None:
        self.headers["x-baton-context-worker"] = answer.runs[0].context_worker
        self.headers["x-baton-generation-worker"] = answer.runs[0].generation_worker
