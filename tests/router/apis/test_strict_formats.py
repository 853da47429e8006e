import pytest

from tests.router.apis.scripted import CHAT, COMPLETIONS, MESSAGES, RESPONSES

UNENFORCEABLE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
async def test_only_a_strict_format_is_refused_for_a_keyword_that_cannot_be_enforced(router, path):
    def fields(strict):
        form = {"name": "answer", "schema": UNENFORCEABLE, "strict": strict}
        if path == RESPONSES:
            return {"text": {"format": {"type": "json_schema", **form}}}
        return {"response_format": {"type": "json_schema", "json_schema": form}}

    await router.accepted(path, **fields(False))
    assert "uniqueItems" in (await router.refused(path, **fields(True)))["message"]


async def test_a_messages_format_is_always_strict(router):
    error = await router.refused(MESSAGES, output_config={"format": {"type": "json_schema", "schema": UNENFORCEABLE}})
    assert "uniqueItems" in error["message"]
