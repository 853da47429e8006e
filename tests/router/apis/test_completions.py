import pytest

from baton_shared.errors import RequestError
from tests.router.apis.scripted import COMPLETIONS


async def test_a_prompt_is_continued_without_a_template(router):
    router.fleet.say(" world" * 30)
    completion = await router.openai.completions.create(model="tiny", prompt="Hello")
    assert router.prompt == "<s>Hello"
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (16, "length")
    assert completion.choices[0].text.startswith(" world world")


@pytest.mark.parametrize("stream", [False, True])
async def test_choices_are_numbered_through_a_batch(router, stream):
    router.fleet.say("a", "bb STOP b", "ccc", "dddd STOP d")
    client = router.openai.with_options(_extra_kwargs={"_strict_response_validation": not stream})
    reply = await client.completions.create(model="tiny", prompt=["x", "y"], n=2, stop="STOP", echo=True, stream=stream)
    texts = [""] * 4
    for choice in [chunk.choices[0] async for chunk in reply] if stream else reply.choices:
        texts[choice.index] += choice.text
    assert texts == ["xa", "xbb ", "yccc", "ydddd "]
    assert [dispatched.stopped for dispatched in router.fleet.dispatched_requests] == [{1}, {1}]
    assert len({rendered.id for rendered in router.fleet.rendered_requests}) == 2


async def test_token_ids_go_in_and_come_out_as_they_are(router):
    router.fleet.say([50, 51])
    body = await router.accepted(COMPLETIONS, prompt=[[5, 6], [7]], max_tokens=2, return_token_ids=True)
    assert [(c["prompt_token_ids"], c["token_ids"]) for c in body["choices"]] == [([5, 6], [50, 51]), ([7], [50, 51])]
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (3, 4)


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_echo_scores_the_prompt_and_offsets_point_into_the_text(router, max_tokens):
    body = await router.accepted(COMPLETIONS, prompt="The user</s> asks", echo=True, logprobs=1, max_tokens=max_tokens)
    (choice,) = body["choices"]
    logprobs, prompt = choice["logprobs"], router.rendered.prompt
    assert choice["text"] == "The user</s> asks" + "Hi"[:max_tokens]
    assert (body["usage"]["completion_tokens"], choice["finish_reason"]) == (max_tokens, "length")
    assert logprobs["token_logprobs"][: len(prompt)] == [None, *(-token_id / 8 for token_id in prompt[1:])]
    assert len(logprobs["tokens"]) == len(prompt) + max_tokens
    assert logprobs["top_logprobs"][0] is None
    for token, logprob, top, offset in list(zip(*logprobs.values(), strict=True))[1:]:
        assert choice["text"].startswith(token, offset)
        assert token in top and max(top.values()) >= logprob


async def test_streamed_logprobs_are_the_unstreamed_ones(router):
    router.fleet.say("é ok")
    whole = (await router.accepted(COMPLETIONS, echo=True, logprobs=2))["choices"][0]["logprobs"]
    chunks = await router.accepted(COMPLETIONS, echo=True, logprobs=2, stream=True)
    assert {key: [each for chunk in chunks for each in chunk["choices"][0]["logprobs"][key]] for key in whole} == whole


async def test_a_batch_that_is_admitted_in_part_is_given_up(router):
    router.fleet.refusals[1] = RequestError("Full.", status=429)
    assert (await router.post(COMPLETIONS, prompt=["a", "b"])).status_code == 429
    assert router.fleet.dispatched_requests[0].closed.is_set()


async def test_a_failure_ends_the_whole_batch(router):
    router.fleet.interruptions[1] = RequestError("Lost.", status=502)
    assert (await router.post(COMPLETIONS, prompt=["a", "b", "c"])).status_code == 502


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": "", "add_special_tokens": False}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt[1]"),
        ({"prompt": [[1], 2]}, "prompt[1]"),
        ({"prompt": [10**6]}, "prompt"),
        ({"prompt": ["a"] * 65, "n": 2}, "prompt"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"suffix": "end"}, "suffix"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
)
async def test_bad_input_is_refused_by_its_field(router, fields, param):
    assert (await router.refused(COMPLETIONS, **fields))["param"] == param
