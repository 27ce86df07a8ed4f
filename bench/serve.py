"""Times streaming from `taut serve` beside streaming from the same model in this process."""

import argparse
import collections
import contextlib
import http.client
import importlib.util
import json
import random
import re
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import taut
from taut.bench.seeded import seeded_checkpoint
from taut.bench.shapes import SHAPES
from taut.bench.timing import flags

Messages = list[dict[str, str]]
Way = Callable[[Messages], Iterable[str]]


@contextlib.contextmanager
def server(folder: Path, options: list[str]) -> Iterator[Callable[[], int]]:
    """Gives a function that waits for the server and returns its port."""
    command = [sys.executable, "-m", "taut", "serve", folder, "--port=0", "--quiet", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:

        def port() -> int:
            for line in process.stderr:
                if found := re.search(r":(\d+)/v1$", line):
                    return int(found[1])
                sys.stderr.write(line)
            raise SystemExit("the server did not start")

        try:
            yield port
        finally:
            process.terminate()
            sys.stderr.write(process.stderr.read())


def ways_to_stream(model: taut.Model, port: int, new: int) -> dict[str, Way]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    options = {"max_tokens": new, "temperature": 0}

    def plain_http(messages: Messages) -> Iterator[str]:
        body = json.dumps({"messages": messages, "stream": True, "ignore_eos": True, **options})
        connection.request("POST", "/v1/chat/completions", body.encode(), {"content-type": "application/json"})
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])["choices"][0]["delta"].get("content", "")

    ways = {"in process": lambda messages: model.stream(messages, ignore_eos=True, **options), "HTTP": plain_http}
    if not importlib.util.find_spec("openai"):
        return ways
    import openai

    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")

    def openai_client(messages: Messages) -> Iterator[str]:
        chunks = client.chat.completions.create(
            model="any", messages=messages, stream=True, extra_body={"ignore_eos": True}, **options
        )
        return (chunk.choices[0].delta.content or "" for chunk in chunks)

    return ways | {"openai client": openai_client}


def question(seed: int) -> Messages:
    letters = random.Random(seed)
    words = ("".join(letters.choices(string.ascii_lowercase, k=3)) for _ in range(32))
    return [{"role": "user", "content": " ".join(words)}]


def compare(ways: dict[str, Way], new: int, runs: int) -> None:
    """Rates are over the whole request. The ways take turns, each time with a new prompt; the first round warms up."""
    firsts, totals = collections.defaultdict(list), collections.defaultdict(list)
    for turn, (name, way) in enumerate([*ways.items()] * (1 + runs)):
        messages, start = question(turn), time.perf_counter()
        times = [time.perf_counter() - start for piece in way(messages) if piece]
        totals[name].append(time.perf_counter() - start)
        firsts[name].append(times[0])
    first_ms = {name: 1e3 * statistics.median(firsts[name][1:]) for name in ways}
    rates = {name: new / statistics.median(totals[name][1:]) for name in ways}
    print(f"{'':14}{'tokens/s':>10}{'share':>8}{'first ms':>10}{'added ms':>10}")
    for name in ways:
        share, added = rates[name] / rates["in process"], first_ms[name] - first_ms["in process"]
        print(f"{name:14}{rates[name]:10.0f}{share:8.1%}{first_ms[name]:10.2f}{added:10.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a checkpoint folder, or one of {', '.join(SHAPES)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--new", type=int, default=256, help="tokens in an answer")
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--checkpoints", type=Path, help="keep and reuse a seeded checkpoint here")
    arguments = parser.parse_args()
    settings = {"device": arguments.device, "threads": arguments.threads, "context": 256 + arguments.new}
    with tempfile.TemporaryDirectory() as scratch:
        name, store = arguments.model, arguments.checkpoints or Path(scratch)
        folder = seeded_checkpoint(SHAPES[name], store / name) if name in SHAPES else Path(name)
        with server(folder, flags(settings)) as port:
            model = taut.Model(folder, **settings)
            print(f"{name} on {model.kernels}, {arguments.new} new tokens, medians of {arguments.runs}")
            compare(ways_to_stream(model, port(), arguments.new), arguments.new, arguments.runs)


if __name__ == "__main__":
    main()
