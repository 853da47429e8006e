"""A `baton up` of simulated workers, which a benchmark starts for itself."""

import contextlib
import re
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator

import aiohttp
import psutil
from msgspec import Struct

from baton_deploy.client.router_client import RouterClient
from benchmarks.harness.client import BenchmarkError, Client, Reply, open_session

BATON = [sys.executable, "-m", "baton_deploy"]


class Fleet(Struct):
    process: psutil.Process
    router: RouterClient
    session: aiohttp.ClientSession
    client: Client

    async def ask(self, text: str, output_tokens: int) -> Reply:
        messages = [{"role": "user", "content": text}]
        return await self.client.chat(messages, min_prompt_tokens=1, output_tokens=output_tokens)


@contextlib.asynccontextmanager
async def running(model: str, **settings: int) -> AsyncIterator[Fleet]:
    with _baton_up(model, settings) as (process, url):
        async with open_session(None) as session:
            yield Fleet(process, RouterClient(url, None), session, Client(session, url, {"model": model}))


@contextlib.contextmanager
def _baton_up(model: str, settings: dict[str, int]) -> Iterator[tuple[psutil.Process, str]]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [*BATON, "up", model, "--port", "0", "--simulate", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            assert process.stdout
            if not (url := next(filter(None, (re.search(r"http://\S+", line) for line in process.stdout)), None)):
                raise BenchmarkError(f"The fleet did not start. To see why, run: {' '.join(command)}")
            yield psutil.Process(process.pid), url[0]
        finally:
            process.send_signal(signal.SIGINT)
