"""Several choices, lists of prompts, echo, penalties and the tokenizer routes."""

import numpy as np
import pytest
from scipy.special import log_softmax
from serving import openai, schema_format, user

import taut
from checkpoints import reference_logits
from scripted import BOS, EOS


def test_choices_have_consecutive_seeds_and_share_the_prompt(seer, seer_model):
    prompt, options = "shared " * 60, {"max_tokens": 12, "temperature": 1}
    expected = [seer_model.generate(user(prompt), seed=5 + index, **options).text for index in range(3)]
    assert len(set(expected)) == 3
    for send in (seer.chat, seer.gathered):
        cached_before = seer.metric('tokens_total{kind="cached"}')
        usage_options = {"stream_options": {"include_usage": True}, "user": send.__name__}
        answer = send(prompt, n=3, seed=5, **options, **usage_options)
        assert [choice.message.content for choice in answer.choices] == expected
        assert answer.usage.prompt_tokens == len(seer_model.encode(user(prompt)))
        assert seer.metric('tokens_total{kind="cached"}') - cached_before >= 2 * 384


def test_each_choice_has_its_own_grammar_state(babbler):
    answer = babbler.chat("go", n=3, response_format=schema_format({"const": [1, 2]}))
    assert [choice.message.content for choice in answer.choices] == ["[1, 2]"] * 3


def test_a_list_of_prompts_with_echo(reciter):
    expected = ["1héy€!"] * 2 + ["y€!"] * 2
    answer = reciter.complete(["1", "y"], n=2, echo=True)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 28)
    chunks = [chunk.choices[0] for chunk in reciter.complete(["1", "y"], n=2, echo=True, stream=True)]
    assert ["".join(chunk.text for chunk in chunks if chunk.index == index) for index in range(4)] == expected
    with pytest.raises(openai.BadRequestError, match="limit is 1024"):
        reciter.complete(["1"] * 9, n=128)
    with pytest.raises(openai.InternalServerError, match="finite"):
        reciter.complete(["1", "3"], n=2)


@pytest.mark.parametrize("stream", [False, True])
def test_echoed_logprobs_are_those_of_transformers(babbler, babbler_folder, stream):
    ids = [BOS, *b"hello"]
    rows = log_softmax(reference_logits(babbler_folder, ids[:-1]), axis=1)
    answer = babbler.complete("hello", echo=True, logprobs=1, max_tokens=0, stream=stream)
    (choice,) = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    logprobs = choice.logprobs
    assert (choice.text, logprobs.tokens, logprobs.text_offset) == ("hello", ["<|bos|>", *"hello"], [0, *range(5)])
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    assert logprobs.token_logprobs[1:] == pytest.approx(rows[np.arange(5), ids[1:]], abs=1e-3)
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == pytest.approx(rows.max(axis=1), abs=1e-3)


def test_echo_keeps_the_end_tokens_entry(reciter):
    """Evaluation tools drop the last entry, which must not be the prompt's."""
    logprobs = reciter.complete([list(b"a!")], echo=True, logprobs=1, max_tokens=1).choices[0].logprobs
    assert logprobs.tokens == ["a", "!", "<|eos|>"]


def test_penalties_and_logit_bias(babbler, babbler_folder, device):
    model, bias = taut.Model(babbler_folder, device, "float32", context=256), {ord("a"): 100, ord("b"): 100}
    assert set(model.generate("go", max_tokens=20, logit_bias=bias).text) <= {"a", "b"}
    texts = set()
    for penalties in ({}, {"presence_penalty": 2}, {"frequency_penalty": -2}):
        options = {"max_tokens": 60, "logit_bias": {EOS: -100}, **penalties}
        texts.add(text := babbler.complete("go", **options).choices[0].text)
        assert text == model.generate("go", **options).text
    assert len(texts) == 3
    with pytest.raises(taut.Error, match="logit_bias must be a dictionary"):
        model.generate("go", logit_bias=[1])


def test_tokenize_and_detokenize(reciter):
    def get_tokens(**body):
        return reciter.post(body, "/tokenize").json()["tokens"]

    assert get_tokens(prompt="é<|eos|>") == [BOS, *"é".encode(), EOS]
    assert get_tokens(prompt="a", add_special_tokens=False) == get_tokens(content="a") == [ord("a")]
    assert get_tokens(messages=user("<|eos|>")) == list(b"<|eos|>")
    assert len(get_tokens(content="x" * 30_000)) == 30_000
    assert reciter.post({"tokens": [*"é".encode(), EOS]}, "/detokenize").json()["prompt"] == "é<|eos|>"
    assert reciter.http.get("/tokenizer_info").json()["eos_token"] == "<|eos|>"
    for path, body in [
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "x" * 1_500_000}),
        ("/detokenize", {"tokens": [304]}),
    ]:
        assert reciter.post(body, path).status_code == 400
