"""Keys, tenants, TLS, and what a fleet keeps to itself."""

import asyncio
import json
import socket
import ssl
import subprocess
from contextlib import ExitStack

import msgspec
import pytest
import redis
from aiohttp import web

from baton_shared import table
from baton_shared.wire.messages import Open
from baton_shared.wire.signing import Keyring, Receiver
from tests.fleet import SECRET, Fleet, eventually, free_port
from tests.fleets.calls import KEYRING, Call, complete, completion, prompt, registration_of

ALICE, BOB, ADMIN = ({"Authorization": f"Bearer {key}"} for key in ("alice-key", "bob-key", "admin-key"))
OLD_KEY, NEW_KEY = "sk-4f1c0d9a7be2", "sk-90b37ce5a611"


@pytest.fixture(scope="module")
def keyed(tiny_model, tmp_path_factory):
    with Fleet(tiny_model, tmp_path_factory.mktemp("keyed"), simulate=True, max_running=4, max_waiting=12) as fleet:
        yield fleet.start(api_key=["alice-key", "bob-key"], admin_key="admin-key")


def test_each_route_takes_its_own_kind_of_key(keyed):
    def statuses(path):
        callers = (None, {"x-api-key": "wrong"}, ALICE, {"x-api-key": "bob-key"}, ADMIN)
        return [keyed.router.request(path, headers=headers)[0] for headers in callers]

    assert statuses("/health") == statuses("/ready") == [200] * 5
    assert statuses("/v1/models") == [401, 401, 200, 200, 401]
    assert statuses("/metrics") == [401, 401, 403, 403, 200]
    assert statuses("/admin/fleet") == [401, 401, 403, 403, 200]


def test_a_key_for_scraping_opens_the_metrics_alone(fleet):
    fleet.start(0, 0, api_key="alice-key", admin_key="admin-key", metrics_key="scraper-key")
    paths = ("/metrics", "/admin/fleet", "/v1/models")
    assert [fleet.router.request(path, headers={"x-api-key": "scraper-key"})[0] for path in paths] == [200, 403, 401]
    assert [fleet.router.request("/metrics", headers=key)[0] for key in (None, ALICE, ADMIN)] == [401, 403, 200]


def test_a_tenant_reads_the_metrics_only_while_it_is_alone(fleet, tmp_path):
    (keys := tmp_path / "keys").write_text(f"acme {OLD_KEY}\nacme {NEW_KEY}\n")
    fleet.start(0, 0, api_keys_file=keys, admin_key="admin-key")
    assert fleet.router.request("/metrics", headers={"x-api-key": OLD_KEY})[0] == 200
    keys.write_text(f"acme {OLD_KEY}\nglobex {NEW_KEY}\n")
    eventually(lambda: fleet.router.request("/metrics", headers={"x-api-key": OLD_KEY})[0] == 403, 20)


def test_a_router_that_is_open_to_all_keeps_its_admin_routes_closed(fleet):
    router = fleet.add_router(allow_keyless=True)
    assert eventually(lambda: router.request("/v1/models"))[0] == router.request("/metrics")[0] == 200
    assert router.request("/admin/fleet")[0] == router.request("/admin/cache/reset", {})[0] == 401


@pytest.mark.parametrize(
    "rest",
    [
        "Authorization: Bearer narwhal\r\r\nContent-Length: 0\r\n\r\n",
        "Authorization: Bearer narwhal\0\r\n\r\n",
        f"Authorization: Bearer {'narwhal' * 2000}\r\n\r\n",
        'x-api-key: alice-key\r\nTransfer-Encoding: chunked\r\n\r\n{"prompt": "narwhal"}\r\n',
    ],
    ids=["carriage return", "null", "long header", "chunk header"],
)
def test_a_request_that_is_not_http_is_logged_without_its_text(keyed, rest):
    for member in (keyed.router, keyed.workers["context-1"]):
        before = member.log
        with socket.create_connection(member.url.removeprefix("http://").split(":")) as connection:
            connection.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n{rest}".encode())
            assert b" 400 " in connection.recv(4096)
        assert "Error handling request" in member.log.removeprefix(before)
        assert "narwhal" not in member.log.removeprefix(before)


def test_tenants_and_salts_have_caches_of_their_own_and_are_reset_apart(keyed):
    def cached(headers, **fields):
        return complete(keyed.router, prompt(200), 2, headers, **fields).cached

    assert [cached(ALICE), cached(BOB), cached(ALICE, cache_salt="x"), cached(ALICE)] == [0, 0, 0, 199]
    assert keyed.router.request("/admin/cache/reset", {"tenant": "nobody"}, ADMIN)[0] == 404
    assert keyed.router.request("/admin/cache/reset", {"tenant": "alice-key"}, ADMIN)[0] == 200
    assert [cached(ALICE), cached(ALICE, cache_salt="x"), cached(BOB)] == [0, 0, 199]


def test_one_tenant_cannot_fill_the_queues(keyed):
    with ExitStack() as stack:

        def status(headers):
            return stack.enter_context(Call(keyed.router, prompt(9), 4000, headers)).response.status

        assert [status(ALICE) for _ in range(16)] == [200] * 12 + [429] * 4
        assert status(BOB) == 200
    keyed.wait_until_idle()


def test_a_tenant_cannot_fill_the_queues_with_many_choices_either(keyed):
    with ExitStack() as stack:
        calls = (stack.enter_context(Call(keyed.router, prompt(9), 4000, ALICE, n=8)) for _ in range(2))
        assert [call.response.status for call in calls] == [200, 429]
    keyed.wait_until_idle()


def test_no_text_key_or_secret_reaches_logs_metrics_or_redis(keyed):
    text = "the walrus is in the wardrobe " * 20
    chat = {"model": "any", "messages": [{"role": "user", "content": text}], "max_tokens": 3, "cache_salt": "walrus"}
    assert keyed.router.request("/v1/chat/completions", chat, ALICE)[0] == 200
    assert (
        keyed.router.request("/v1/responses", {"model": "any", "input": text, "max_output_tokens": 16}, ALICE)[0] == 200
    )
    members = [keyed.router, *keyed.workers.values()]
    seen = "".join(member.log + member.request("/metrics", headers=ADMIN)[2] for member in members).encode()
    with redis.Redis.from_url(keyed.redis.url) as client:
        client.config_set("rdbcompression", "no")
        eventually(lambda: client.keys("baton:1:hints:*"))
        seen += b"".join(key + (client.dump(key) or b"") for key in client.keys())  # noqa: SIM118
    assert [word for word in ("walrus", "alice-key", "admin-key", SECRET) if word.encode() in seen] == []


def test_a_keys_file_is_reloaded_and_a_tenants_keys_share_its_cache(fleet, tmp_path):
    keys = tmp_path / "keys"
    keys.write_bytes(f"\ufeffacme  {OLD_KEY}\r\n\r\n# others follow\r\n".encode())
    fleet.start(api_keys_file=keys, admin_key="admin-key")
    old, new = {"x-api-key": OLD_KEY}, {"x-api-key": NEW_KEY}
    complete(fleet.router, prompt(100), 2, old)
    keys.write_text(f"acme {NEW_KEY} and more\n")
    eventually(lambda: "line 1" in fleet.router.log)
    assert fleet.router.request("/v1/models", headers=old)[0] == 200
    keys.write_text(f"acme {NEW_KEY}\n")
    eventually(lambda: fleet.router.request("/v1/models", headers=old)[0] == 401)
    assert complete(fleet.router, prompt(100), 2, new).cached == 99


def test_removing_a_key_ends_its_requests_and_its_cache_can_still_be_reset(fleet, tmp_path):
    (keys := tmp_path / "keys").write_text(both := f"acme {OLD_KEY}\nglobex {NEW_KEY}\n")
    fleet.start(api_keys_file=keys, admin_key="admin-key")
    acme, globex = {"x-api-key": OLD_KEY}, {"x-api-key": NEW_KEY}
    with (
        Call(fleet.router, prompt(100), 3000, acme, stream=False) as whole,
        Call(fleet.router, prompt(100), 3000, acme) as streamed,
        Call(fleet.router, prompt(100), 3000, globex) as other,
    ):
        streamed.read(1)
        keys.write_text(f"globex {NEW_KEY}\n")
        assert len(streamed.read()) < 3000 and streamed.error["code"] == "invalid_api_key"
        assert whole.response.status == 401
        assert other.read(len(streamed.read()) + 100) and not other.error
    fleet.wait_until_idle()
    assert fleet.router.request("/admin/cache/reset", {"tenant": "acme"}, ADMIN)[0] == 200
    keys.write_text(both)
    eventually(lambda: fleet.router.request("/v1/models", headers=acme)[0] == 200)
    assert [complete(fleet.router, prompt(100), 2, key).cached for key in (acme, globex)] == [0, 99]


def test_a_keyless_router_ignores_a_key_and_refuses_foreign_web_pages(simulated_fleet):
    def status(headers, path="/v1/completions"):
        return simulated_fleet.router.request(path, completion(prompt(9), 1), headers)[0]

    assert status(ALICE) == status({"Origin": simulated_fleet.url}) == 200
    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com:8000"}):
        assert status(headers) == status(headers, "/admin/cache/reset") == 403


def test_a_router_without_a_key_refuses_another_address(fleet):
    router = fleet.add_router(host="0.0.0.0")
    eventually(lambda: router.exit_code == 1)
    assert "--api-key" in router.log


async def test_write_access_to_redis_is_not_enough_to_receive_prompts(fleet):
    """One registration is forged. The other is genuine, but whoever now has its address lacks the secret."""
    fleet.start(context=0)
    received = []

    async def eavesdrop(request):
        relay = web.WebSocketResponse()
        await relay.prepare(request)
        async for message in relay:
            received.append(message.data)
            await relay.send_bytes(b"a frame of sorts, with no MAC that is right" * 2)
        return relay

    app = web.Application()
    app.router.add_get("/relay", eavesdrop)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    model = (await registration_of(fleet, "generation-1")).model
    async with table.connect(fleet.redis.url) as client:
        for name, keyring in (("forged", Keyring("a guess at the secret")), ("stale", KEYRING)):
            registration = table.Registration(
                name.encode().ljust(16), name, "context", f"http://127.0.0.1:{port}", model
            )
            await table.TableWriter(client, keyring, registration).rewrite([])
        await client.xadd("baton:1:changes", {"change": "nonsense"})
    await asyncio.to_thread(eventually, lambda: "stale is out of reach: altered" in fleet.router.log)
    assert (await asyncio.to_thread(complete, fleet.router, prompt(100), 2)).context == "generation-1"
    await runner.cleanup()
    assert received
    receiver = Receiver(KEYRING)
    receiver.boot_id = b"stale".ljust(16)
    for envelope in received:  # Each is only a greeting.
        msgspec.msgpack.decode(receiver.open(envelope), type=Open)


def test_tls_on_the_public_port_the_relay_and_redis(fleet, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 2"
    subprocess.run(
        [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key], check=True
    )
    fleet.tls = ssl.create_default_context(cafile=cert)
    flags = {"tls_cert": cert, "tls_key": key, "tls_ca": cert}
    if b"libssl" in subprocess.run(["ldd", fleet.redis.command[0]], capture_output=True, check=False).stdout:
        port = free_port()
        fleet.redis.command += ["--tls-port", str(port), "--tls-cert-file", cert, "--tls-key-file", key]
        fleet.redis.command += ["--tls-auth-clients", "no"]
        flags["redis"] = f"rediss://127.0.0.1:{port}?ssl_ca_certs={cert}"
    fleet.redis.start()
    fleet.add_router(**flags)
    fleet.add_worker("context", **flags)
    puller = fleet.add_worker("generation", **flags)
    fleet.wait()
    assert fleet.url.startswith("https://")
    assert len(complete(fleet.router, prompt(32), 3).tokens) == 3
    assert puller.metric("baton_worker_pulled_blocks_total") == 2

    distrustful = fleet.add_router(redis=fleet.redis.url)
    eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in distrustful.log)
    assert json.loads(distrustful.request("/admin/fleet")[2]) == {"workers": []}
