"""Chooses one request's workers, one phase at a time, from the current state of the fleet. It does no I/O."""

from array import array
from typing import Generic, Literal

from msgspec import Struct

from baton_router.fleet.view import Cohort, FleetView, M
from baton_router.placement.scoring import Group, MatchedPrompt, Placement, place
from baton_shared.block_keys import Chain
from baton_shared.wire.capabilities import needed_by
from baton_shared.wire.messages import Serving, StartRequest

# With `--disaggregate auto`, a request skips the context worker if its generation worker would have to compute at most
# this many tokens of the prompt.
AUTO_TOKENS = 256

# How a request's two phases are placed. With "split" they are on separate workers. With "auto" the generation worker
# does both, because little of the prompt is left to compute. With "alone" one worker does both, because the other role
# has no worker.
Mode = Literal["split", "auto", "alone"]


class Route(Struct, Generic[M], frozen=True):
    """The worker that will generate a request's tokens, and whether a context worker computes the prompt for it."""

    mode: Mode
    cohort: Cohort[M]
    generation: Placement[M]


class RoutePlanner(Generic[M]):
    """Places one request. It remembers which workers have refused or failed it, for when it is placed again."""

    def __init__(
        self, view: FleetView[M], root: bytes, prompt: "array[int]", turn: int, may_skip_context: bool
    ) -> None:
        self.request: StartRequest | None = None  # if set, only workers that can run it as it now stands are chosen
        self.weights: str | None = None  # set at the first output, since the rest must come from the same weights
        self.avoided: set[M] = set()  # workers that refused the request because they were full or too old
        self.suspects: set[M] = set()  # workers that failed the request; used again only if no other is left
        self._view = view
        self._root = root
        self._prompt = prompt
        self._turn = turn
        self._may_skip_context = may_skip_context
        self._chains: dict[int, Chain] = {}  # by block size
        self._hints: dict[int, list[bytes]] = {}

    def route(self) -> Route[M] | None:
        """Choose the generation worker, and whether it does both phases. Returns None if no worker is left to try."""
        cohorts = self._cohorts()
        cohorts = [cohort for cohort in cohorts if cohort.generation] or cohorts
        routes = [route for cohort in cohorts if (route := self._route_in(cohort))]
        # Cohorts take turns when they tie.
        return min(routes[:: 1 if self._turn % 2 else -1], key=lambda route: route.generation.seconds, default=None)

    def route_with_room(self, full: M) -> Route[M] | None:
        """A route on which the request can start at once, in place of waiting at the worker `full`."""
        avoided, self.avoided = self.avoided, self.avoided | {full}
        route = self.route()
        self.avoided = avoided
        return route if route and route.generation.has_room else None

    def can_continue(self) -> bool:
        """Whether any worker can add another token to the request's longest choice."""
        return bool(self._cohorts())

    def needs(self) -> frozenset[str]:
        """The capabilities that the request needs and that some workers lack."""
        lacking = self._view.lacking
        return lacking.intersection(needed_by(self.request)) if lacking and self.request else frozenset()

    def num_output_pages(self, serving: Serving) -> int:
        """The pages that the tokens generated so far take, beyond those of the prompt."""
        if not (self.request and any(self.request.outputs.values())):
            return 0
        num_tokens, outputs = len(self._prompt), self.request.outputs.values()
        return sum(serving.pages_for(num_tokens + len(tokens)) - serving.pages_for(num_tokens) for tokens in outputs)

    def context(self, route: Route[M]) -> Placement[M] | None:
        """Choose the context worker.

        Call this after the generation worker has admitted the request, so that the choice is based on the latest load.
        """
        cohort = next((cohort for cohort in self._cohorts() if cohort.format == route.cohort.format), None)
        if cohort and (group := self._allowed(cohort.context)):
            return place(self._match(cohort), group, cohort.everyone, self._turn, computes=True, generates=False)
        return None

    def expect(self, route: Route[M], placement: Placement[M]) -> None:
        """Record that a worker is about to have the prompt's blocks, so that similar requests are drawn to it.

        Blocks that it only fetches are left out, because the peer that already has them remains the better source.
        """
        hints = self._hints[route.cohort.format.block_size]
        first = (len(self._prompt) - placement.num_to_compute) // route.cohort.format.block_size
        self._view.affinity.expect(placement.worker.slot, hints[min(first, len(hints) - 1) :])

    def expect_answer(self, worker: M, token_ids: list[int]) -> None:
        """Record that a worker has the blocks of these generated tokens, which follow the prompt.

        An agent sends its next turn at once, before these blocks have been published in Redis.
        """
        if worker.serving and (chain := self._chains.get(size := worker.serving.format.block_size)):
            num_blocks, num_left = divmod(len(self._prompt), size)
            if num_left + len(token_ids) >= size:
                rest = self._prompt[num_blocks * size :] + array("I", token_ids)
                self._view.affinity.expect(worker.slot, Chain(chain.key(num_blocks), rest, size).hints())

    def avoid(self, worker: M) -> None:
        """Do not choose this worker again, since it refused the request."""
        self.avoided.add(worker)
        self.withdraw(worker)

    def withdraw(self, worker: M) -> None:
        """Undo what `expect` recorded for a worker."""
        for hints in self._hints.values():
            self._view.affinity.withdraw(worker.slot, hints)

    def _cohorts(self) -> list[Cohort[M]]:
        num_generated = max(map(len, self.request.outputs.values()), default=0) if self.request else 0
        cohorts = self._view.cohorts_for(len(self._prompt) + num_generated, self.needs())
        if self.weights is None:
            return cohorts
        return [cohort for cohort in cohorts if cohort.format.weights == self.weights]

    def _route_in(self, cohort: Cohort[M]) -> Route[M] | None:
        group = self._allowed(cohort.generation or cohort.context)
        if not group:
            return None
        prompt, can_split = self._match(cohort), bool(cohort.context and cohort.generation)
        if self._may_skip_context or not can_split:
            both = place(prompt, group, cohort.everyone, self._turn, computes=True, generates=True)
            if not can_split or both.num_to_compute <= AUTO_TOKENS:
                return Route("auto" if can_split else "alone", cohort, both)
        return Route("split", cohort, place(prompt, group, cohort.everyone, self._turn, computes=False, generates=True))

    def _allowed(self, group: Group[M]) -> Group[M]:
        if not (self.avoided or self.suspects):
            return group
        allowed = [worker for worker in group.workers if worker not in self.avoided]
        return Group([worker for worker in allowed if worker not in self.suspects] or allowed)

    def _match(self, cohort: Cohort[M]) -> MatchedPrompt:
        """Find out how many of the prompt's blocks each worker has cached, at this cohort's block size."""
        size = cohort.format.block_size
        if size not in self._hints:
            self._chains[size] = Chain(self._root, self._prompt, size)
            self._hints[size] = self._chains[size].hints()
        num_tokens, matches = len(self._prompt), self._view.affinity.match(self._hints[size])
        serving = cohort.serving
        return MatchedPrompt(num_tokens, size, matches, serving.pages_for(num_tokens), self.num_output_pages(serving))
