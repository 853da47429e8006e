"""Real Redis servers on loopback, and an address that can be moved from one to another."""

import asyncio
import socket
import subprocess
from contextlib import closing, suppress

import redis

from tests.fleet import RedisServer, eventually


class Server(RedisServer):
    """A running server with a configuration file, which a Sentinel needs."""

    def __init__(self, folder, *options, config=""):
        folder.mkdir()
        super().__init__(folder)
        (folder / "redis.conf").write_text(config)
        program, *defaults = self.command
        self.command = [program, folder / "redis.conf", *defaults, "--repl-diskless-sync-delay", "0", *options]
        self.password = None

    def start(self):
        self._process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        eventually(lambda: socket.create_connection(("127.0.0.1", self.port)).close() is None)

    def call(self, *words):
        with redis.Redis("127.0.0.1", self.port, password=self.password, protocol=2) as client:
            return client.execute_command(*words)


class MovingAddress:
    """Like a name in DNS: new connections go to `server`, and open ones stay where they are. It may add TLS."""

    def __init__(self, server, tls=None):
        self.server, self._tls = server, tls

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._forward, "127.0.0.1", 0, ssl=self._tls)
        self.url = f"redis://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()

    async def _forward(self, reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        await asyncio.gather(_copy(reader, server_writer), _copy(server_reader, writer))


async def _copy(reader, writer):
    with suppress(ConnectionError), closing(writer):
        while data := await reader.read(2**16):
            writer.write(data)
