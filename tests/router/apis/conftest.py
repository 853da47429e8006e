from contextlib import AsyncExitStack

import pytest

from tests.fleet import RedisServer
from tests.router.apis.scripted import scripted_router


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    server.start()
    yield server.url
    server.kill()


@pytest.fixture
async def serve(redis_url):
    """Starts a scripted router with a template and settings."""
    async with AsyncExitStack() as routers:
        yield lambda *args, **settings: routers.enter_async_context(scripted_router(redis_url, *args, **settings))


@pytest.fixture
async def router(serve):
    """A scripted router with Qwen3's template, which has reasoning and tools."""
    return await serve()
