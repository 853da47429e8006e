"""Runs steps in the model's thread, one after another, and measures how long they take."""

import asyncio
from concurrent.futures import Executor, Future

from baton_shared import clock
from baton_worker import metrics
from baton_worker.engine.step import Result, Runner, Step
from baton_worker.engine.watchdog import Watchdog
from baton_worker.rate import Rate

Launch = Future[list[Result]]


class StepExecutor:
    def __init__(self, runner: Runner, thread: Executor) -> None:
        self.rate = Rate()
        self.last_step_seconds = 0.0
        self.watchdog = Watchdog()
        self._runner = runner
        self._thread = thread

    def launch(self, step: Step, after: Launch | None = None) -> Launch:
        """Queue a step. If it was scheduled ahead, `after` is the step before it, which draws its input tokens."""
        return self._thread.submit(self._run, step, after)

    async def results(self, step: Step, launch: Launch) -> list[Result]:
        """Wait for a step to end. Steps must be awaited in the order in which they were launched."""
        began = clock.now()
        self.watchdog.begin(step)
        try:
            results = await asyncio.wrap_future(launch)
        finally:
            seconds = self.last_step_seconds = clock.now() - began
            self.watchdog.end(seconds)
        num_tokens = sum(len(span.token_ids) for span in step.spans)
        metrics.COMPUTED_TOKENS.inc(num_tokens)
        # Only a step that computes at least a block of prompt tokens tells how fast prompts are computed.
        if num_tokens - len(step.spans) >= self._runner.kinds[0].block_size:
            self.rate.add(num_tokens, seconds)
        return results

    async def touch_ahead(self, num_used: int) -> bool:
        """Use an idle moment to have the host supply one page of the pool in advance. False if it has enough."""
        if not (shared := self._runner.shared):
            return False
        return await asyncio.wrap_future(self._thread.submit(shared.touch_ahead, num_used))

    def _run(self, step: Step, after: Launch | None) -> list[Result]:
        if after:
            step.continue_from(after.result())
        return self._runner.run(step)
