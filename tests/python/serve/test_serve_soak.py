"""Many good, bad and abandoned requests at once."""

import collections
import contextlib
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

from serving import image_part, schema_format, until, user

from vision_checkpoints import data_url, picture

REQUESTS, CLIENTS = 2000, 16
KINDS = ["whole", "streamed", "logprobs", "schema", "bad", "left", "left early", "half sent"]
HEADERS = {"content-type": "application/json"}


def good_request(seed):
    content = [image_part(data_url(picture(56, 56, seed)))] if seed % 4 == 0 else f"{seed} " * (1 + seed)
    return {"messages": user(content), "seed": seed, "temperature": 1, "max_tokens": 16, "ignore_eos": True}


def held_to(schema):
    return {"response_format": schema_format(schema), "ignore_eos": False}


FAULTS = [
    {"n": 0},
    {"top_p": 7},
    {"messages": user("x" * 5000)},
    {"messages": user([image_part("data:image/png;base64,AAAA")])},
    held_to({"type": 1}),
]


def streamed_text(response):
    chunks = [json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def test_no_crash_no_crossed_answer_and_flat_memory(seer, seer_model):
    goods = [good_request(seed) for seed in range(32)]
    texts = [seer_model.generate(g["messages"], **{k: g[k] for k in g.keys() - {"messages"}}).text for g in goods]
    assert len(set(texts)) == len(goods)

    def request(number):
        dice = random.Random(number)
        kind, pick = dice.choice(KINDS), dice.randrange(len(goods))
        changes = {
            "streamed": {"stream": True},
            "logprobs": {"logprobs": True, "top_logprobs": 3},
            "schema": held_to({"const": [number]}),
            "bad": dice.choice(FAULTS),
            "left": {"max_tokens": None, "stream": True},
            "left early": {"max_tokens": None, "stream": number % 2 == 0},
        }
        body = json.dumps(goods[pick] | changes.get(kind, {})).encode()
        with contextlib.closing(http.client.HTTPConnection(seer.url.removeprefix("http://"), timeout=60)) as connection:
            sent = body[: len(body) // 2] if kind == "half sent" else body
            connection.request("POST", "/v1/chat/completions", sent, HEADERS | {"content-length": len(body)})
            if kind in ("half sent", "left early"):
                time.sleep(dice.random() / 50)
                return kind
            with connection.getresponse() as response:
                if response.status == 429:
                    time.sleep(0.02)
                    return "busy"
                assert response.status == (400 if kind == "bad" else 200), response.read()
                if kind == "left":
                    response.read(500)
                elif kind == "streamed":
                    assert streamed_text(response) == texts[pick]
                elif kind != "bad":
                    text = json.load(response)["choices"][0]["message"]["content"]
                    assert text == (f"[{number}]" if kind == "schema" else texts[pick])
        return kind

    # A request that fills the context touches every page of the cache.
    seer.chat("x" * 4000, extra_body={"ignore_eos": True})
    outcomes, resident, files = collections.Counter(), [], []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for first in range(0, REQUESTS, REQUESTS // 4):
            outcomes.update(clients.map(request, range(first, first + REQUESTS // 4)))
            until(lambda: seer.metric("requests_in_flight") == 0)
            resident.append(seer.metric("resident_memory_bytes"))
            files.append(seer.metric("open_fds"))
    print(outcomes, resident, files)
    assert min(outcomes[kind] for kind in KINDS) > 50
    assert resident[-1] - resident[0] < 8e6
    assert files[-1] - files[0] < CLIENTS
