import pytest

from tests.fleets.redis.servers import Server


@pytest.fixture
def start(tmp_path):
    """Starts a server with the given options."""
    servers = []

    def start(*options, config=""):
        servers.append(Server(tmp_path / f"redis-{len(servers)}", *options, config=config))
        servers[-1].start()
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
