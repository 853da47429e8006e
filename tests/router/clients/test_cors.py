"""Requests from the pages of other origins."""

from contextlib import closing
from http.client import HTTPConnection

import pytest

from baton_router.clients.cors import AllowedOrigins
from baton_router.settings import RouterSettings
from baton_shared.errors import StartupError
from tests.fleets.calls import completion, prompt

PAGE = "https://app.example.com"


def test_a_named_origin_may_send_a_key_and_read_replies_and_errors(fleet):
    fleet.start(
        0, 1, api_key="key", admin_key="admin-key", cors_origin=["http://other", "HTTPS://App.example.com:443/"]
    )

    def preflight(path, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        with closing(HTTPConnection(fleet.url.removeprefix("http://"))) as connection:
            connection.request("OPTIONS", path, headers=asked | {"Origin": origin})
            reply = connection.getresponse()
        return reply.status, *(reply.headers[f"Access-Control-Allow-{name}"] for name in ("Origin", "Headers"))

    assert preflight("/v1/completions", PAGE) == (204, PAGE, "authorization")
    assert preflight("/v1/completions", PAGE + ".test") == preflight("/admin/drain", PAGE) == (401, None, None)
    for key, stream, expected in (("key", False, 200), ("key", True, 200), ("wrong", False, 401)):
        body = completion(prompt(9), 2, stream=stream)
        status, headers, _ = fleet.router.request("/v1/completions", body, {"Origin": PAGE, "x-api-key": key})
        assert (status, headers["Access-Control-Allow-Origin"], headers["Vary"]) == (expected, PAGE, "Origin")


def test_a_router_without_keys_opens_only_its_apis_to_a_named_origin(fleet):
    router = fleet.start(0, 0, cors_origin=PAGE).router
    assert router.request("/v1/models", headers={"Origin": PAGE})[0] == 200
    assert router.request("/v1/models", headers={"Origin": "https://example.com"})[0] == 403
    assert router.request("/admin/cache/reset", {}, {"Origin": PAGE})[0] == 403


@pytest.mark.parametrize("origin", ["app.example.com", PAGE + "/chat", "https://*.example.com", "null", "*"])
def test_an_origin_that_no_browser_sends_or_that_opens_a_keyless_router_is_refused(origin):
    with pytest.raises(StartupError, match="--cors-origin"):
        AllowedOrigins(RouterSettings(model="m", cors_origin=(origin,)))
