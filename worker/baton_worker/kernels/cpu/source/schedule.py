"""How threads work through a program.

Every thread claims tasks of the current op until none is left, and then waits until all of them are done. It waits for
tasks, never for other threads. So a thread that the operating system has paused delays the others only if it has
claimed a task.
"""

from collections.abc import Callable
from typing import Any

from baton_worker.kernels.cpu import ops
from baton_worker.kernels.cpu.ops import CLAIMED, DONE, FIELDS, KIND, ROW_WORDS
from baton_worker.kernels.cpu.source import (
    attention,
    projection,
    recurrence,
    routing,
    rowwise,
    sampling,
    selection,
    streams,
)
from baton_worker.kernels.cpu.source.language.scalars import (
    BUNDLE,
    Pointer,
    function,
    increment,
    observe,
    pause,
    reader,
    yield_core,
)

_SPINS_BEFORE_YIELD = 200

OpRunner = Callable[[Pointer, int], None]


@function
def _wait(counter: Pointer, goal: int) -> None:
    spins = 0
    while observe(counter) < goal:
        spins += 1
        if spins < _SPINS_BEFORE_YIELD:
            pause()
        else:
            yield_core()


@function
def _run_nothing(row: Pointer, num_threads: int) -> None:
    pass


def _also_running(kind: Any, count: Callable[..., int], work: Callable[..., None], others: OpRunner) -> OpRunner:
    number, read = ops.KINDS.index(kind), reader(kind)

    @function
    def run_op(row: Pointer, num_threads: int) -> None:
        if row[KIND] != number:
            others(row, num_threads)
            return
        op = read(row + FIELDS)
        num_tasks = count(op, num_threads)
        task = increment(row + CLAIMED)
        while task < num_tasks:
            work(op, task, num_tasks, num_threads)
            increment(row + DONE)
            task = increment(row + CLAIMED)
        _wait(row + DONE, num_tasks)

    return run_op


_SAMPLING: list[Any] = [(ops.Pick, sampling.count_pick, sampling.pick)]
_MODEL: list[Any] = [
    (ops.MatchStreams, rowwise.count_rowwise, streams.match_streams),
    (ops.MixStreams, rowwise.count_rowwise, streams.mix_streams),
    (ops.AddToStreams, rowwise.count_rowwise, streams.add_to_streams),
    (ops.LayerNorm, rowwise.count_rowwise, rowwise.layer_norm),
    (ops.Select, selection.count_select, selection.select),
    (ops.AttendSelected, selection.count_attend_selected, selection.attend_selected),
    (ops.Scan, recurrence.count_scan, recurrence.scan),
    (ops.Convolve, recurrence.count_convolve, recurrence.convolve),
    (ops.SortByExpert, routing.count_sort, routing.sort_by_expert),
    (ops.Route, rowwise.count_rowwise, routing.route),
    (ops.Gather, rowwise.count_rowwise, rowwise.gather),
    (ops.Multiply, rowwise.count_rowwise, rowwise.multiply_rows),
    (ops.LookUp, rowwise.count_rowwise, rowwise.look_up),
    (ops.Normalize, rowwise.count_rowwise, rowwise.normalize),
    (ops.Rotate, rowwise.count_rowwise, rowwise.rotate),
    (ops.Write, attention.count_write, attention.write),
    (ops.Merge, attention.count_merge, attention.merge),
    (ops.Attend, attention.count_attend, attention.attend),
    (ops.Project, projection.count_project, projection.project),
]
_run_op: OpRunner = _run_nothing
for _kind, _count, _work in _SAMPLING if BUNDLE.kernels == "sampling" else _MODEL:
    _run_op = _also_running(_kind, _count, _work, _run_op)


@function
def run(program: Pointer) -> None:
    first, stop, num_threads = program[0], program[1], program[2]
    for index in range(first, stop):
        _run_op(program + (1 + index) * ROW_WORDS, num_threads)
