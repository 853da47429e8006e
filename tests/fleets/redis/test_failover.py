"""Members follow the primary when it moves, and refuse servers that cannot hold the table."""

import socket

import pytest

from baton_shared import table
from baton_shared.errors import StartupError
from baton_worker.relay.publisher import own_address
from tests.fleet import eventually, free_port
from tests.fleets.redis.members import discovering, publishing, until
from tests.fleets.redis.servers import MovingAddress


async def test_members_leave_a_primary_that_has_become_a_replica(start):
    old, new = start(), start()
    async with MovingAddress(old) as address, publishing(address.url) as worker, discovering(address.url) as router:
        await until(lambda: router.mirrors(worker))
        await router.redis.set("response", "before")
        address.server = new
        old.call("REPLICAOF", "127.0.0.1", new.port)
        worker.store()
        await until(lambda: new.call("EXISTS", worker.key) and router.mirrors(worker))
        await router.redis.eval("redis.call('SET', KEYS[1], 'after')", 1, "response")
        assert new.call("GET", "response") == b"after"


async def test_a_router_leaves_a_replica_that_gets_no_writes(start, caplog):
    stale, primary = start("--replicaof", "127.0.0.1", str(free_port())), start()
    async with MovingAddress(stale) as address, publishing(primary.url) as worker, discovering(address.url) as router:
        await until(lambda: "is a replica" in caplog.text)
        address.server = primary
        await until(lambda: router.mirrors(worker))


def start_sentinel(start, primary):
    config = f"""
        requirepass sentinel-word
        sentinel monitor fleet 127.0.0.1 {primary.port} 1
        sentinel auth-pass fleet data-word
        sentinel down-after-milliseconds fleet 1000
        sentinel failover-timeout fleet 2000
    """
    sentinel = start("--sentinel", config=config)
    sentinel.password = "sentinel-word"
    return sentinel


@pytest.mark.slow
async def test_members_follow_sentinel_to_a_new_primary(start):
    old = start("--requirepass", "data-word")
    new = start("--requirepass", "data-word", "--masterauth", "data-word", "--replicaof", "127.0.0.1", str(old.port))
    old.password = new.password = "data-word"
    eventually(lambda: new.call("ROLE")[3] == b"connected")
    sentinel = start_sentinel(start, old)
    eventually(lambda: any(b"ok" in fields for fields in sentinel.call("SENTINEL", "REPLICAS", "fleet")))
    sentinels = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"  # the first one is down
    url = f"redis+sentinel://:data-word@{sentinels}/fleet/2?sentinel_password=sentinel-word"
    async with publishing(url) as worker, discovering(url) as router:
        await until(lambda: router.mirrors(worker))
        old.kill()
        worker.store()
        await until(lambda: router.mirrors(worker))
        await router.redis.set("response", "after")
        assert "db2" in new.call("INFO")
        assert await own_address(router.redis, socket.AF_INET) == "127.0.0.1"


@pytest.mark.parametrize("ending", ["other?sentinel_password=sentinel-word", "fleet?sentinel_password=wrong-word"])
async def test_the_log_says_that_sentinel_names_no_primary(start, caplog, ending):
    sentinel = start_sentinel(start, start("--requirepass", "data-word"))
    async with publishing(f"redis+sentinel://:data-word@127.0.0.1:{sentinel.port}/{ending}"):
        await until(lambda: "No Sentinel" in caplog.text)
    assert "-word" not in caplog.text


def start_cluster(start):
    return start("--cluster-enabled", "yes", "--cluster-port", str(free_port()))


async def test_a_cluster_is_refused_by_name(start):
    with pytest.raises(StartupError, match="Redis Cluster"):
        async with table.connect(start_cluster(start).url):
            pass


async def test_a_cluster_that_appears_later_is_named_in_the_log(start, caplog):
    first = start()
    async with MovingAddress(first) as address, publishing(address.url):
        address.server = start_cluster(start)
        first.kill()
        await until(lambda: "Redis Cluster" in caplog.text)


async def test_a_sentinel_in_a_plain_url_is_refused_with_the_right_scheme(start):
    with pytest.raises(StartupError, match=r"redis\+sentinel://"):
        async with table.connect(start("--sentinel").url):
            pass


def test_a_router_and_a_worker_exit_with_one_line_on_a_cluster(start, fleet):
    url = start_cluster(start).url
    for member in (fleet.add_router(redis=url), fleet.add_worker("generation", redis=url)):
        assert eventually(lambda member=member: member.exit_code)
        (line,) = member.log.splitlines()
        assert "Redis Cluster" in line
