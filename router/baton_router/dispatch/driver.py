"""Takes one request through admission, context, hand-off and generation, and starts over if a worker is lost."""

import asyncio
import logging
from collections.abc import Callable

from msgspec.structs import replace

from baton_router.dispatch.answer import Answer
from baton_router.dispatch.timings import RequestTimings
from baton_router.dispatch.worker_request import WorkerRequest
from baton_router.fleet.link import Link
from baton_router.fleet.worker_state import Load
from baton_router.placement.planner import Route, RoutePlanner
from baton_router.placement.scoring import Placement
from baton_shared.errors import RequestError
from baton_shared.sampling import Logprobs
from baton_shared.wire.capabilities import CAPABILITIES, minimal
from baton_shared.wire.messages import Phase, Prefetch, Renew, Resume, StartRequest, Stop

log = logging.getLogger(__name__)

MAX_LOSSES = 2  # A request that loses a third worker may well be what kills them.
MAX_REFUSALS = 3  # After this many full workers have refused a request, the client gets a 429.
MAX_MOVES = 3  # A request leaves at most this many workers at which it waits for room.
_MAX_ATTEMPTS = 20
_PREFETCH_TOKENS = 512  # A longer context phase takes several steps, so its blocks can be pulled while it runs.
_WAIT_FOR_WORKER = (100, 0.05)  # How many times an admitted request looks for a worker, and how many seconds apart.


class RequestDriver:
    def __init__(self, start: StartRequest, planner: RoutePlanner[Link]) -> None:
        self.context_worker = self.generation_worker = ""
        self._timings = RequestTimings(start.num_prompt_tokens)
        self._answer = Answer(start, planner, self._timings)
        self.outputs = self._answer.outputs  # It is called for each token, so no method stands in between.
        self.open_choices = self._answer.open_choices
        self._start = start
        self._planner = planner
        planner.request = start
        self._worker_requests: list[WorkerRequest] = []
        self._num_worker_requests = 0
        self._num_moves_for_room = 0
        self._is_admitted = False
        self._driver = asyncio.create_task(self._drive())

    @property
    def prompt_scores(self) -> list[Logprobs]:
        return self._answer.prompt_scores

    @property
    def weights(self) -> str | None:
        return self._planner.weights

    @property
    def num_cached_tokens(self) -> int:
        return self._timings.num_cached_tokens

    async def admitted(self) -> None:
        while not self._is_admitted:
            await self._answer.next_update()

    def stop(self, choice: int) -> None:
        if (tokens := self._answer.stop(choice)) is not None:
            if self._worker_requests:
                self._planner.expect_answer(self._worker_requests[0].link, tokens[:-1])
            for sent in self._worker_requests:
                sent.link.send(Stop(sent.request_id, choice))
            self._answer.changed.set()

    def close(self) -> None:
        if self.open_choices:  # Otherwise the driver's task is about to end by itself.
            self._driver.cancel()
        self._end_worker_requests()
        self._timings.close()

    def log_fields(self) -> dict[str, object]:
        workers = {"context_worker": self.context_worker, "generation_worker": self.generation_worker}
        return self._timings.fields() | workers | {"weights": self.weights}

    async def _drive(self) -> None:
        try:
            await self._run_with_failover()
        except asyncio.CancelledError:
            # A cancelled task keeps its exception, whose frames would keep this request alive until a full collection.
            return
        except RequestError as error:
            self._answer.error = error
        except Exception:
            log.exception("Request %s failed in the router", self._start.request_id)
            self._answer.error = RequestError("The router failed on this request.", status=500)
        self._answer.wake_reader()

    async def _run_with_failover(self) -> None:
        num_losses = 0
        error = full = None
        for _ in range(_MAX_ATTEMPTS):
            route = (full and self._planner.route_with_room(full)) or await self._find_route()
            full, self._answer.has_outgrown_worker = None, False
            if route is None:
                break
            try:
                return await self._attempt(route)
            except _MoveError as move:
                full = move.full
                self._timings.moved()
            except _AttemptError as failure:
                error = failure.error
                if error.status in (429, 501):  # The worker is full, or too old.
                    self._planner.avoid(failure.link)
                elif error.status in (500, 502):
                    num_losses += 1
                    self._planner.suspects.add(failure.link)
                    self._timings.failed_over()
                elif error.status != 503:  # The request is at fault, or with 409 the router and the worker disagree.
                    error.status = 500 if error.status == 409 else error.status
                    break
                if num_losses > MAX_LOSSES or len(self._planner.avoided) >= MAX_REFUSALS:
                    break
            finally:
                self._end_worker_requests()
        raise error or _no_worker_error(self._planner.needs())

    async def _find_route(self) -> Route[Link] | None:
        num_tries, seconds = _WAIT_FOR_WORKER
        for _ in range(num_tries):
            if (route := self._planner.route()) or not self._is_admitted:
                return route
            await asyncio.sleep(seconds)
        return None

    async def _attempt(self, route: Route[Link]) -> None:
        if not self.open_choices:
            return
        generation = self._start_on_worker(route, route.generation, "generation" if route.mode == "split" else "both")
        await self._until(lambda: generation.is_accepted, generation)
        if route.mode == "split":
            await self._hand_off(route, generation)
        else:
            self._admit(route, route.generation)
        await self._until(lambda: False, generation)

    async def _hand_off(self, route: Route[Link], generation: WorkerRequest) -> None:
        placement = self._planner.context(route)
        if placement is None:
            status = 429 if self._planner.avoided else 503
            raise _AttemptError(
                generation.link, RequestError("No context worker has room. Try again shortly.", status=status)
            )
        context = self._start_on_worker(route, placement, "context")
        await self._until(lambda: context.is_accepted, context, generation)
        self._admit(route, placement)
        if placement.num_to_compute > _PREFETCH_TOKENS and self._start.sampling.max_tokens > 1:
            generation.link.send(Prefetch(generation.request_id, context.link.source, context.request_id))
        await self._until(lambda: context.without_token.isdisjoint(self.open_choices), context, generation)

        # From here on the context worker does not matter: without it, the generation worker recomputes.
        if self.open_choices:
            generation.link.send(Resume(generation.request_id, self._outputs_so_far(), context.link.source))
            self._planner.expect(route, route.generation)
        assert context.link.serving
        while self.open_choices and not generation.without_token.isdisjoint(self.open_choices):
            try:
                async with asyncio.timeout(context.link.serving.lease_seconds / 3):
                    await self._until(lambda: generation.without_token.isdisjoint(self.open_choices), generation)
            except TimeoutError:
                context.link.send(Renew(context.request_id))
        if self.open_choices:
            self._worker_requests.remove(context)
            context.link.end(context, cancel=True)

    def _start_on_worker(self, route: Route[Link], placement: Placement[Link], phase: Phase) -> WorkerRequest:
        link, is_first_phase = placement.worker, phase != "generation"
        self._num_worker_requests += 1
        num_tokens, serving = self._start.num_prompt_tokens, route.cohort.serving
        num_pages = serving.pages_for(num_tokens) + self._planner.num_output_pages(serving)
        load = Load(placement.num_to_compute, len(self.open_choices), num_tokens, num_pages)
        sent = WorkerRequest(self._answer, link, f"{self._start.request_id}.{self._num_worker_requests}", phase, load)
        self._worker_requests.append(sent)
        start = replace(
            self._start,
            request_id=sent.request_id,
            phase=phase,
            outputs=self._outputs_so_far(),
            # A worker of another version may rightly render a chat otherwise, so it is not asked to check this one.
            chat=self._start.chat if is_first_phase and self._start.chat and link.capabilities == CAPABILITIES else b"",
            source=placement.source.source if placement.source else None,
            is_retry=self._is_admitted,
        )
        link.begin(sent, minimal(start) if link.lacks else start)
        if is_first_phase:
            self._planner.expect(route, placement)
        return sent

    def _outputs_so_far(self) -> dict[int, list[int]]:
        return {choice: tokens.copy() for choice, tokens in self.open_choices.items()}

    def _admit(self, route: Route[Link], first: Placement[Link]) -> None:
        self.context_worker, self.generation_worker = first.worker.name, route.generation.worker.name
        self._is_admitted = True
        self._planner.avoided.clear()
        self._answer.wake_reader()
        self._timings.placed(route.mode, first)

    async def _until(self, condition: Callable[[], bool], *needed: WorkerRequest) -> None:
        """Wait until `condition` holds or the request ends. The attempt fails if one of `needed` fails meanwhile."""
        while self.open_choices:
            if self._answer.has_outgrown_worker:
                raise _MoveError
            if condition():
                return
            for sent in needed:
                if sent.error:
                    raise _AttemptError(sent.link, sent.error)
                if sent.waits_for_room:
                    self._move_if_there_is_room(sent)
            self._answer.changed.clear()
            await self._answer.changed.wait()

    def _move_if_there_is_room(self, sent: WorkerRequest) -> None:
        """Nothing is awaited from here until the request has taken the room, so no other request can count on it."""
        sent.waits_for_room = False
        if self._num_moves_for_room < MAX_MOVES and self._planner.route_with_room(sent.link):
            self._num_moves_for_room += 1
            self._planner.withdraw(sent.link)
            raise _MoveError(full=sent.link)

    def _end_worker_requests(self) -> None:
        # A worker that has done both phases and ended every choice itself has nothing left to cancel.
        cancel = bool(self.open_choices) or len(self._worker_requests) > 1
        while self._worker_requests:
            sent = self._worker_requests.pop()
            sent.link.end(sent, cancel=cancel)


def _no_worker_error(needs: frozenset[str]) -> RequestError:
    if needs:
        outermost = sorted(name for name in needs if name.rpartition(".")[0] not in needs)
        fields = ", ".join(name.removeprefix("Start.") for name in outermost)
        return RequestError(f"The ready workers are too old for this request's {fields}. Upgrade them.", status=503)
    return RequestError("No worker is ready. Try again shortly.", status=503)


class _MoveError(Exception):
    """Ends an attempt whose workers are sound, because the request is better off elsewhere."""

    def __init__(self, full: Link | None = None) -> None:
        self.full = full  # The worker at which it waits for room, if that is the reason.


class _AttemptError(Exception):
    def __init__(self, link: Link, error: RequestError) -> None:
        self.link = link
        self.error = error
