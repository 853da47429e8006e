"""The admin routes read a body as the public ones do."""

import codecs

import pytest


@pytest.mark.parametrize("path", ["/admin/cache/reset", "/admin/drain", "/admin/scale"])
def test_a_body_that_is_not_encoded_as_it_claims_is_refused(simulated_fleet, path):
    status, _, text = simulated_fleet.router.request(path, b"not gzip", {"content-encoding": "gzip"})
    assert status == 400 and "Content-Encoding" in text


def test_a_byte_order_mark_changes_nothing(simulated_fleet):
    status, _, text = simulated_fleet.router.request("/admin/drain", codecs.BOM_UTF8 + b'{"name": "nobody"}')
    assert status == 404 and "No worker" in text


def test_a_wrong_body_is_answered_with_a_right_one(simulated_fleet):
    status, _, text = simulated_fleet.router.request("/admin/scale", {"role": "context"})
    assert status == 400 and "count" in text and "ROLE" in text
