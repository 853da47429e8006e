"""Runs child processes, restarts those that crash, and makes sure that none outlives this process."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from msgspec import Struct

from baton_deploy import ERROR_PREFIX
from baton_shared.errors import StartupError

logger = logging.getLogger(__name__)

_STOP_SECONDS = 3
_MAX_BACKOFF_SECONDS = 30
_MAX_LINE_BYTES = 2**30

# The children join this shell's process group. Its input is a pipe from the supervisor, which the kernel closes however
# the supervisor ends, even by SIGKILL. It then removes the scratch folder and kills the group, itself included.
_REAPER = """trap '' HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0"""


class Program(Struct, frozen=True, kw_only=True):
    name: str
    command: list[str]  # every user of the host can read it, so it holds no secret
    variables: dict[str, str] = {}  # added to this process's own
    quiet: bool = False  # show its output only to explain a failed start
    may_leave: bool = False  # a clean exit is a drain, not a crash


class Supervisor:
    def __init__(self, process_group: int) -> None:
        self.serving = False  # until then, a child's exit fails the launch
        self._process_group = process_group
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._stopping = False

    async def keep_running(self, program: Program) -> None:
        backoff_seconds = 1
        while not self._stopping:
            started = time.monotonic()
            status, last_line = await self._run(program)
            if self._stopping:
                return
            if not self.serving:
                raise StartupError(_explain(program, status, last_line))
            if status == 0 and program.may_leave:
                logger.info("%s has left the fleet.", program.name)
                return
            if time.monotonic() - started > 2 * _MAX_BACKOFF_SECONDS:
                backoff_seconds = 1
            logger.warning("%s Restarting it in %d s.", _explain(program, status, last_line), backoff_seconds)
            await asyncio.sleep(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    async def stop(self, names: Iterable[str], how: signal.Signals) -> None:
        """Signal these children and wait for them. From here on, no child is restarted."""
        self._stopping = True
        processes = [self._processes[name] for name in names if name in self._processes]
        for process in processes:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, how)  # `send_signal` might reap the child behind asyncio's back
        for process in processes:
            await process.wait()

    async def stop_now(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.stop(self._processes, signal.SIGINT), _STOP_SECONDS)
        await self.stop(self._processes, signal.SIGKILL)

    async def _run(self, program: Program) -> tuple[int, str]:
        """Run to its end, showing its output. Returns its exit status, and its refusal or else its last line."""
        process = self._processes[program.name] = await asyncio.create_subprocess_exec(
            *program.command,
            env=os.environ | program.variables,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            limit=_MAX_LINE_BYTES,
            process_group=self._process_group,
        )
        assert process.stdout
        refusal = last_line = ""
        async for raw in process.stdout:
            last_line = raw.decode(errors="replace").rstrip()
            if last_line.startswith(ERROR_PREFIX):
                refusal = last_line  # held back, because every worker may be about to say the same
            elif not program.quiet:
                print(f"[{program.name}] {last_line}", file=sys.stderr)
        return await process.wait(), refusal or last_line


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
        await supervisor.stop_now()
        reaper.stdin.close()
        await reaper.wait()


def _explain(program: Program, status: int, last_line: str) -> str:
    if last_line.startswith(ERROR_PREFIX):
        return last_line.removeprefix(ERROR_PREFIX)
    if status == -signal.SIGKILL:
        return f"{program.name} was killed, perhaps for lack of memory."
    return f"{program.name} exited with status {status}." + (f" Its last line: {last_line}" if last_line else "")
