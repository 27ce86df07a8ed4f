"""Images through the server."""

import base64

import pytest
from PIL import Image
from scipy.special import log_softmax
from serving import image_part, openai, user

from vision_checkpoints import data_url, encoded, picture, reference_logits


def text_part(text):
    return {"type": "text", "text": text}


def test_images_over_several_turns_are_seen_as_by_transformers(seer, seer_model, seer_folder):
    # The second has the size of the first, and must not be taken from the cache.
    for first in (picture(90, 60, 1), picture(90, 60, 2)):
        images = [first, picture(56, 140)]
        messages = [
            *user([text_part("What is"), image_part(data_url(images[0]))]),
            {"role": "assistant", "content": "Noise."},
            *user([image_part(data_url(images[1])), text_part("And this?")]),
        ]
        ids = seer_model.encode(messages)
        best = log_softmax(reference_logits(seer_folder, ids, images)[-1]).max()
        for ask, options in ((seer.chat, {}), (seer.gathered, {"stream_options": {"include_usage": True}})):
            answer = ask(messages, max_tokens=1, logprobs=True, **options)
            assert answer.usage.prompt_tokens == len(ids)
            assert answer.choices[0].logprobs.content[0].logprob == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("texts", [["<image>"], ["<|eos|>"], ["<|e", "os|>"], ["<im", "a", "ge>"]], ids="+".join)
def test_special_token_text_beside_an_image_stays_text(seer, texts):
    def prompt_tokens(texts):
        parts = [image_part(data_url(picture(56, 56))), *map(text_part, texts)]
        return seer.chat(user(parts), max_tokens=1).usage.prompt_tokens

    assert prompt_tokens(texts) == prompt_tokens(["x" * len(text) for text in texts])


def as_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


@pytest.mark.parametrize(
    ("urls", "message"),
    [
        (lambda: [as_url(b"%!PS-Adobe-3.0 EPSF-3.0")], "none of JPEG"),
        (lambda: [as_url(encoded(picture(200, 200))[:2000])], "truncated"),
        (lambda: ["data:image/png,/etc/hostname"], "must have the form"),
        (lambda: [as_url(encoded(Image.new("1", (9000, 9000))))], "limit is 80,000,000"),
        (lambda: [as_url(encoded(Image.new("1", (8000, 8100))))] * 5, "limit of 320,000,000"),
        (lambda: [as_url(encoded(Image.new("1", (400, 400))))] * 30, "context holds 4096"),
    ],
    ids=["unknown format", "cut off", "not base64", "too many pixels", "too many together", "too many tokens"],
)
def test_bad_images(seer, urls, message):
    with pytest.raises(openai.BadRequestError, match=message):
        seer.chat(user(list(map(image_part, urls()))), stream=True)


def test_a_text_model_refuses_images(reciter):
    with pytest.raises(openai.BadRequestError, match="takes no images"):
        reciter.chat(user([image_part(data_url(picture(56, 56)))]))
