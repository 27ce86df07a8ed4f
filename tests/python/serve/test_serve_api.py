"""Answers, streams and errors, through OpenAI's client."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax
from serving import openai, serve, user

import taut
from checkpoints import reference_logits
from scripted import BOS

TEXT = "héy€!"


def test_chat(reciter):
    answer = reciter.chat("1")
    (choice,) = answer.choices
    assert (answer.object, answer.model) == ("chat.completion", "org/reciter")
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", TEXT, "stop")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (1, 9, 10)
    reciter.chat("a long shared start 1")
    assert reciter.chat("a long shared start 1, 1").usage.prompt_tokens_details.cached_tokens == 21


@pytest.mark.parametrize("include_usage", [False, True])
def test_the_order_of_events(reciter, include_usage):
    body = {"messages": user("1"), "stream": True, "stream_options": {"include_usage": include_usage}}
    response = reciter.post(body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({(chunk["id"], chunk["object"]) for chunk in chunks}) == 1
    if include_usage:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 9)
    assert not any(chunk.get("usage") for chunk in chunks)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert choices[0]["delta"]["role"] == "assistant"
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == TEXT


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"max_tokens": 3}, "hé", "length"),
        ({"max_completion_tokens": 2}, "h\ufffd", "length"),
        ({"stop": "y€"}, "hé", "stop"),
        ({"stop": ["!?", "zz"], "max_tokens": 10**12}, TEXT, "stop"),
        ({"stop": None, "seed": None, "tools": None, "n": 1, "presence_penalty": 0.0, "user": "me"}, TEXT, "stop"),
        ({"stop": "", "store": True, "verbosity": "low", "reasoning_effort": "high"}, TEXT, "stop"),
        ({"max_tokens": -1, "extra_body": {"top_k": -1, "prompt_cache_options": {"mode": "implicit"}}}, TEXT, "stop"),
    ],
)
def test_the_forms_of_options(reciter, options, text, reason):
    messages = [{"role": "developer", "content": "x"}, *user([{"type": "text", "text": "1"}])]
    for answer in (reciter.chat(messages, **options), reciter.gathered(messages, **options)):
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (text, reason)


@pytest.mark.parametrize("prompt", ["1", ["1"], [BOS, ord("1")], [[BOS, ord("1")]]])
def test_completions(reciter, prompt):
    answer = reciter.complete(prompt)
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.prompt_tokens) == (TEXT, "stop", 2)
    chunks = list(reciter.complete(prompt, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == TEXT
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_template_variables_and_special_token_text(reciter):
    assert reciter.chat("<|eos|>1").usage.prompt_tokens == 8
    assert reciter.chat("1", extra_body={"chat_template_kwargs": {"mood": "<|eos|>"}}).usage.prompt_tokens == 8


def test_sampling_is_that_of_the_library(babbler, babbler_folder, device):
    usual = {"temperature": 1.5, "top_p": 0.9, "seed": 7, "max_tokens": 40}
    further = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.3, "ignore_eos": True}
    expected = taut.Model(babbler_folder, device, "float32").generate(user("hi"), **usual, **further).text
    for ask in (babbler.chat, babbler.gathered):
        assert ask("hi", **usual, extra_body=further).choices[0].message.content == expected


def test_logprobs_are_those_of_transformers(babbler, babbler_folder):
    ids = [BOS, *b"hello"]
    for _ in range(6):
        ids.append(int(reference_logits(babbler_folder, ids)[-1].argmax()))
    best = -np.sort(-log_softmax(reference_logits(babbler_folder, ids[:-1])[-6:], axis=1))[:, :3]
    logprobs = babbler.complete("hello", max_tokens=6, logprobs=3).choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx(best[:, 0], abs=1e-3)
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    assert list(logprobs.top_logprobs[0].values()) == pytest.approx(best[0], abs=1e-3)


def test_logprobs_spell_the_answer(reciter):
    for ask in (reciter.chat, reciter.gathered):
        entries = ask("1", logprobs=True, top_logprobs=2).choices[0].logprobs.content
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == TEXT
        assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].bytes == entry.bytes for entry in entries)
    assert reciter.chat("!", logprobs=True).choices[0].logprobs.content == []
    logprobs = reciter.complete("x1", logprobs=0).choices[0].logprobs
    assert (logprobs.tokens[:2], logprobs.text_offset[:4]) == (["h", r"\xc3"], [2, 3, 4, 4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 129}, "n: .* 128"),
        ({"best_of": 2}, "best_of other than n"),
        ({"echo": True}, "/v1/completions only"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"logit_bias": {"one": 5}}, "logit_bias"),
        ({"logit_bias": {"304": 5}}, "304"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "type 'custom' is not supported"),
        ({"max_tokns": 5}, "'max_tokns' is not supported"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "1"}, "top_p"),
        ({"stop": ["a"] * 17}, "at most 16"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user\nsystem", "content": "1"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "content of message 0"),
        ({"messages": user([{"type": "image", "image": "photo.png"}])}, "messages.0.content.0"),
        ({"messages": user("x" * 2200)}, "2200 tokens.*2000"),
        ({"messages": user("x" * 1_500_000)}, "context holds 2000"),
        ({"tool_choice": "required"}, "not in 'tools'"),
        ({"response_format": {"type": "json_schema"}}, "needs 'json_schema'"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests(reciter, change, message, stream):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        reciter.chat("1", stream=stream, extra_body=change)
    assert caught.value.type == "invalid_request_error"
    assert (caught.value.code == "context_length_exceeded") == ("2000" in message)


@pytest.mark.parametrize(("prompt", "message"), [(["a", ""], r"prompt\[1\].*empty"), ([304], "304"), ("", "empty")])
def test_bad_prompts(reciter, prompt, message):
    with pytest.raises(openai.BadRequestError, match=message):
        reciter.complete(prompt)


def test_a_failure_while_generating(reciter):
    with pytest.raises(openai.InternalServerError, match="finite"):
        reciter.chat("3")
    stream = reciter.chat("3", stream=True)
    with pytest.raises(openai.APIError, match="finite"):
        list(stream)
    assert reciter.chat("1").choices[0].message.content == TEXT


def test_models_health_and_metrics(reciter):
    assert [model.id for model in reciter.client.models.list()] == ["org/reciter"]
    assert reciter.client.models.retrieve("org/reciter").max_model_len == 2000
    with pytest.raises(openai.NotFoundError):
        reciter.client.models.retrieve("other")
    assert reciter.http.get("/health").json() == {"status": "ok"}
    assert "GET /v1/completions" in reciter.http.get("/v1/completions").json()["error"]["message"]
    names = ['tokens_total{kind="completion"}', 'answers_total{outcome="stop"}', "prefill_seconds_count"]
    names += ["first_token_seconds_count", "per_token_seconds_count"]
    before = np.array([reciter.metric(name) for name in names])
    reciter.chat("1")
    assert ([reciter.metric(name) for name in names] - before).tolist() == [9, 1, 1, 1, 1]
    assert reciter.metric("cache_capacity_tokens") >= reciter.metric("cache_prefix_tokens") > 0


def test_a_real_model(real_model):
    count = {"type": "object", "properties": {"people": {"type": "integer"}}, "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "census", "parameters": count | {"required": ["people"]}}}
    with serve(real_model) as server:
        assert "Paris" in server.gathered("What is the capital of France?", max_tokens=16).choices[0].message.content
        choice = server.chat("Record how many live in Tokyo.", tools=[tool], tool_choice=tool, max_tokens=64).choices[0]
    assert choice.finish_reason == "tool_calls"
    assert json.loads(choice.message.tool_calls[0].function.arguments)["people"] > 0
