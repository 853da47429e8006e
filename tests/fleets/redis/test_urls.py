"""A Redis URL works, or is refused in one line that repeats no part of a password."""

import ssl
import subprocess

import pytest

from baton_shared import table
from baton_shared.errors import StartupError
from tests.fleet import free_port
from tests.fleets.redis.members import discovering, publishing, until
from tests.fleets.redis.servers import MovingAddress


async def check_that_changes_arrive(url):
    async with publishing(url) as worker, discovering(url) as router:
        await until(lambda: router.mirrors(worker))
        worker.store()
        await until(lambda: router.mirrors(worker))


@pytest.mark.parametrize(
    "ending",
    [
        "?protocol=3",
        "?protocol=2",
        "?ssl=false",
        "/3?client_name=baton&socket_keepalive=yes&health_check_interval=5&retry_on_timeout=true",
        "?max_connections=1&timeout=5&socket_timeout=2.5&socket_connect_timeout=2",
    ],
)
async def test_options_work(start, caplog, ending):
    server = start("--requirepass", "a/b@c")
    await check_that_changes_arrive(f"redis://:a%2Fb%40c@127.0.0.1:{server.port}{ending}")
    assert "Waiting for Redis" not in caplog.text


async def test_a_unix_socket_works(start, tmp_path_factory):
    path = tmp_path_factory.mktemp("unix") / "socket"
    start("--unixsocket", path)
    await check_that_changes_arrive(f"unix://{path}?db=1")


@pytest.mark.parametrize(("scheme", "option"), [("redis", "&ssl=true"), ("rediss", "")])
async def test_tls_works(start, tmp_path, scheme, option):
    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=redis -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(cert, key)
    async with MovingAddress(start(), tls) as address:
        await check_that_changes_arrive(f"{address.url.replace('redis', scheme)}?ssl_ca_certs={cert}{option}")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://:hunter@{}", "redis://"),
        ("redis+cluster://:hunter@{}", "Redis Cluster"),
        ("redis://:hunter@{}?decode_responses=true", "Option 1"),
        ("redis://{}?password=a&hunter=b", "Option 2"),
        ("redis://:hunter@{}?protocol=4", "protocol"),
        ("redis://:hunter@{}?socket_timeout=0.5", "socket_timeout"),
        ("redis://:hunter@{}?max_connections=0", "max_connections"),
        ("redis://{}?db=hunter", "db"),
        ("redis://:hunter@{}?ssl_ca_certs=ca.pem", "rediss://"),
        ("rediss://:hunter@{}?ssl=false", "ssl=false"),
        ("rediss://:hunter@{}?ssl_ca_certs=/no/such/file", "No such file"),
        ("rediss://:hunter@{}?ssl_cert_reqs=hunter", "ssl_cert_reqs"),
        ("redis://{}/hunter", "database"),
        ("redis://{}#hunter", "Percent-encode"),
        ("redis://127.0.0.1:hunter", "Percent-encode"),
        ("redis://:hunter@{}?sentinel_password=hunter", "redis+sentinel://"),
        ("redis+sentinel://:hunter@{}", "NAME"),
        ("unix:///no/such/socket?ssl=true&password=hunter", "unix://"),
    ],
)
async def test_a_bad_url_is_refused(url, cause):
    with pytest.raises(StartupError) as refusal:
        async with table.connect(url.format(f"127.0.0.1:{free_port()}")):
            pass
    message = str(refusal.value)
    assert cause in message
    assert "hunter" not in message
    assert "\n" not in message
