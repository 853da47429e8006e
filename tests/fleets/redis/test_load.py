"""The table survives a Redis that is full, and a router whose users keep all of their connections busy."""

import asyncio

from tests.fleets.redis.members import discovering, publishing, until


def fill(server, policy):
    """Put the server over its limit, with data that only the `allkeys` policies may evict."""
    server.call("SET", "ballast", bytes(8 * 2**20))
    server.call("CONFIG", "SET", "maxmemory-policy", policy, "maxmemory", "4mb")


async def test_new_members_find_each_other_in_a_full_redis_and_hints_return_with_room(start, caplog):
    server = start()
    async with publishing(server.url) as old:
        await until(lambda: server.call("EXISTS", old.key))
        fill(server, "noeviction")
        await until(lambda: "is at its maxmemory" in caplog.text)
        async with publishing(server.url) as new, discovering(server.url) as router:
            await until(lambda: router.links.keys() == {old.boot_id, new.boot_id})
            assert server.call("TTL", new.key) > 0
            old.store()
            server.call("DEL", "ballast")
            await until(lambda: router.mirrors(old) and router.mirrors(new))


async def test_a_worker_stays_registered_if_its_hints_alone_are_too_many(start, caplog):
    server = start()
    server.call("CONFIG", "SET", "maxmemory", server.call("INFO")["used_memory"] + 2**20)
    async with publishing(server.url, num_hints=50_000) as worker, discovering(server.url) as router:
        await until(lambda: "is at its maxmemory" in caplog.text and worker.boot_id in router.links)


async def test_both_members_say_why_if_redis_evicts_the_whole_table(start, caplog):
    server = start()
    fill(server, "volatile-ttl")
    async with publishing(server.url) as worker, discovering(server.url) as router:
        await until(lambda: "is at its maxmemory" in caplog.text and "policy volatile-ttl" in caplog.text)
        server.call("DEL", "ballast")
        await until(lambda: router.mirrors(worker))


async def test_evicted_hints_are_written_again(start):
    server = start()
    async with publishing(server.url) as worker:
        for _ in range(2):
            await until(lambda: set(server.call("SMEMBERS", worker.hints_key)) == worker.held)
            server.call("DEL", worker.hints_key)
            worker.store()


async def test_a_burst_of_users_waits_for_connections_and_discovery_does_not(start):
    server = start()
    async with discovering(f"{server.url}?socket_timeout=600") as router:
        users = [asyncio.create_task(router.redis.blpop(["turns"])) for _ in range(300)]
        async with publishing(server.url) as worker:
            await until(lambda: router.mirrors(worker))
        server.call("RPUSH", "turns", *range(300))
        assert sorted(int(turn) for _, turn in await asyncio.gather(*users)) == list(range(300))
