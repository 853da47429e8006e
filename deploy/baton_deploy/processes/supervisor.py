"""Runs child processes, restarts those that crash, and makes sure that none outlives this process."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from msgspec import Struct

from baton_deploy import ERROR_PREFIX

logger = logging.getLogger(__name__)

_STOP_SECONDS = 3
_MAX_BACKOFF_SECONDS = 30
_MAX_LINE_BYTES = 2**30

# This shell script cleans up after the supervisor. All children join its process group.
# It waits on a pipe from the supervisor, which the kernel closes when the supervisor ends, even by SIGKILL.
# It then removes the scratch folder and kills the whole group, itself included.
_REAPER = """trap '' HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0"""


class Program(Struct, frozen=True, kw_only=True):
    name: str
    command: list[str]  # every user of the host can read it, so it holds no secret
    variables: dict[str, str] = {}  # added to this process's own
    files: list[int] = []  # descriptors that it inherits
    quiet: bool = False  # show its output only to explain a failed start
    may_drain: bool = False  # exit status 0 means that it was drained, so it is not restarted


class Child:
    """Runs a program, and restarts it after a crash. The task `ending` returns the reason for its final exit."""

    def __init__(self, program: Program, process_group: int) -> None:
        self.has_served = False  # an exit before this is set is a failed start, and is not retried
        self._program = program
        self._process_group = process_group
        self._process: asyncio.subprocess.Process | None = None
        self._stop_signal = signal.SIGTERM
        self._is_stopped = asyncio.Event()
        self.ending = asyncio.create_task(self._keep_running())

    @property
    def has_ended(self) -> bool:
        return self.ending.done()

    @property
    def _is_interrupted(self) -> bool:
        """Whether it was stopped without a drain. Its output is then hidden, since it may be a stray traceback."""
        return self._stop_signal is not signal.SIGTERM

    def stop(self, how: signal.Signals) -> None:
        self._stop_signal = how
        self._is_stopped.set()
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, how)  # `send_signal` might reap the child behind asyncio's back

    async def _keep_running(self) -> str:
        backoff_seconds = 1
        while True:
            started = time.monotonic()
            status, last_line = await self._run()
            reason = _explain(self._program, status, last_line)
            if self.has_served and status == 0 and self._program.may_drain:
                if not self._is_interrupted:
                    logger.info("%s has left the fleet.", self._program.name)
                return reason
            if self._is_stopped.is_set() or not self.has_served:
                return reason
            if time.monotonic() - started > 2 * _MAX_BACKOFF_SECONDS:
                backoff_seconds = 1
            logger.warning("%s Restarting it in %d s.", reason, backoff_seconds)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_stopped.wait(), backoff_seconds)
                return reason
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    async def _run(self) -> tuple[int, str]:
        """Runs the program once and shows its output. Returns its exit status, and its error line or last line."""
        program = self._program
        try:
            process = self._process = await asyncio.create_subprocess_exec(
                *program.command,
                env=os.environ | program.variables,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                pass_fds=program.files,
                limit=_MAX_LINE_BYTES,
                process_group=self._process_group,
            )
        except OSError as error:
            return 1, f"{ERROR_PREFIX}{program.name} cannot be started: {error.strerror}."
        if self._is_stopped.is_set():  # `stop` was called while the process was being created
            self.stop(self._stop_signal)
        assert process.stdout
        error_line = last_line = ""
        async for raw in process.stdout:
            last_line = raw.decode(errors="replace").rstrip()
            if last_line.startswith(ERROR_PREFIX):
                error_line = last_line  # held back, because every worker may print the same error
            elif not (program.quiet or self._is_interrupted):
                with contextlib.suppress(OSError):  # a log that nobody reads must not stop the fleet
                    print(f"[{program.name}] {last_line}", file=sys.stderr)
        return await process.wait(), error_line or last_line


async def stop(children: Collection[Child], how: signal.Signals, timeout: float | None = None) -> None:
    """Signals these children and waits for them to exit. They are not restarted."""
    for child in children:
        child.stop(how)
    if children:
        await asyncio.wait([child.ending for child in children], timeout=timeout)


def stop_signals() -> asyncio.Queue[signal.Signals]:
    """From now on, SIGINT and SIGTERM arrive in this queue."""
    arrivals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, arrivals.put_nowait, number)
    return arrivals


class Supervisor:
    def __init__(self, process_group: int) -> None:
        self.children: dict[str, Child] = {}  # by name; a new child replaces an ended one of the same name
        self._process_group = process_group

    def start(self, programs: list[Program]) -> list[Child]:
        for program in programs:
            logger.info("Starting %s.", program.name)
            self.children[program.name] = Child(program, self._process_group)
        return [self.children[program.name] for program in programs]


@contextlib.asynccontextmanager
async def supervise(scratch: Path) -> AsyncIterator[Supervisor]:
    """A supervisor whose children, and the folder `scratch`, are gone when the block or this process ends."""
    reaper = await asyncio.create_subprocess_exec(
        "/bin/sh", "-c", _REAPER, "baton-reaper", scratch, stdin=asyncio.subprocess.PIPE, process_group=0
    )
    assert reaper.stdin
    supervisor = Supervisor(reaper.pid)
    try:
        yield supervisor
    finally:
        await stop(supervisor.children.values(), signal.SIGINT, _STOP_SECONDS)
        await stop(supervisor.children.values(), signal.SIGKILL)
        reaper.stdin.close()
        await reaper.wait()


def _explain(program: Program, status: int, last_line: str) -> str:
    if last_line.startswith(ERROR_PREFIX):
        return last_line.removeprefix(ERROR_PREFIX)
    if status == -signal.SIGKILL:
        return f"{program.name} was killed, perhaps for lack of memory."
    return f"{program.name} exited with status {status}." + (f" Its last line: {last_line}" if last_line else "")
