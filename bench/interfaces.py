"""Times each feature of generation through C++, Python, the command line and HTTP, on two sizes of input.

Every interface is a process of its own, and is timed from outside. Start-up runs from its launch to the first token of
a small request. The other figures are medians of later requests, each with a new prompt of a new length. The command
line starts anew for each request, so it has no such first token.
"""

import argparse
import base64
import contextlib
import http.client
import json
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from serve import server
from taut.bench.seeded import seeded_checkpoint
from taut.bench.shapes import SHAPES
from taut.bench.timing import GREEDY, SAMPLED, flags
from taut.hub import find_checkpoint

Json = dict[str, Any]
QUESTION_TOKENS = 23
NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 1000}
TOOL = {"name": "plot", "parameters": {"type": "object", "properties": {"y": NUMBERS}, "required": ["y"]}}


@dataclass(frozen=True)
class Size:
    prompt_tokens: int
    new_tokens: int
    image_side: int


SIZES = Size(150, 30, 300), Size(1500, 300, 950)


@dataclass(frozen=True)
class Feature:
    interfaces: str = "C++ Python CLI HTTP"
    loading: Json = field(default_factory=dict)
    options: Json = field(default_factory=dict)
    over_http: Json | None = None
    """In place of `options`."""


FEATURES = {
    "greedy": Feature(),
    "sampled": Feature(options=SAMPLED),
    "stop": Feature("Python CLI HTTP", options={"stop": "never written"}),
    "logprobs": Feature("C++ Python HTTP", options={"logprobs": 5}, over_http={"logprobs": True, "top_logprobs": 5}),
    "mask": Feature(
        "C++ Python HTTP",
        options={"token_mask": True},
        over_http={
            "response_format": {"type": "json_schema", "json_schema": {"name": "numbers", "schema": NUMBERS}},
            "ignore_eos": False,
        },
    ),
    "tools": Feature(
        "HTTP",
        options={"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required", "ignore_eos": False},
    ),
    "int8": Feature(loading={"quantize": "int8"}),
    "int4": Feature(loading={"quantize": "int4"}),
    "cache": Feature(loading={"kv_cache": "int8"}),
    "lookup": Feature(loading={"draft": "lookup"}),
    "vocabulary": Feature(),
    "prefix": Feature("C++ Python HTTP"),
    "image": Feature(),
    "logits": Feature("C++ Python", options={"logits": True}),
}


@dataclass(frozen=True)
class Request:
    text: str
    options: Json
    system: str = ""
    image: Path | None = None

    def messages(self, image_part: Callable[[Path], Json]) -> list[Json]:
        content = [image_part(self.image), {"type": "text", "text": self.text}] if self.image else self.text
        return [*opening(self.system), {"role": "user", "content": content}]


def opening(system: str) -> list[Json]:
    return [{"role": "system", "content": system}] if system else []


Ask = Callable[[Request], Callable[[], Iterator[object]]]
"""Prepares a request, and returns what sends it and yields as the answer arrives."""


class Setup:
    """One feature on one checkpoint: its requests, and a way to start each interface."""

    def __init__(self, name: str, folder: Path, scratch: Path, arguments: argparse.Namespace) -> None:
        self._name, self._feature, self._folder, self._scratch = name, FEATURES[name], folder, scratch
        self._program = arguments.program
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._random = random.Random(0)
        self._systems = {size: self._text(size.prompt_tokens) for size in SIZES if name == "prefix"}
        self._loading = {"device": arguments.device, "context": 4096, **self._feature.loading}
        if name == "vocabulary":  # Either end holds the EOS id.
            self._loading["vocabulary"] = [*range(2000), self._tokenizer.get_vocab_size() - 1]

    def request(self, size: Size, turn: int) -> Request:
        options = {**GREEDY, "max_tokens": size.new_tokens}
        tokens = (QUESTION_TOKENS if self._name in ("prefix", "image") else size.prompt_tokens) + turn
        image = self._photo(size.image_side) if self._name == "image" else None
        return Request(self._text(tokens), options, self._systems.get(size, ""), image)

    def _text(self, tokens: int) -> str:
        words = ("".join(self._random.choices(string.ascii_lowercase, k=5)) for _ in range(tokens))
        return self._tokenizer.decode(self._ids(" ".join(words))[:tokens])

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def _photo(self, side: int) -> Path:
        """Smooth noise, which compresses about as well as a photograph."""
        noise = np.frombuffer(self._random.randbytes(3 * (side // 6) ** 2), np.uint8).reshape(side // 6, -1, 3)
        Image.fromarray(noise).resize((side, side)).save(path := self._scratch / "photo.jpg", quality=90)
        return path

    def _flags(self) -> list[str]:
        settings = dict(self._loading)
        if "vocabulary" in settings:
            (path := self._scratch / "ids.json").write_text(json.dumps(settings["vocabulary"]))
            settings["vocabulary"] = path
        return flags(settings)

    @contextlib.contextmanager
    def _answerer(self, command: list[Any], prefixes: list[Any], describe: Callable[[Request], Json]) -> Iterator[Ask]:
        settings = json.dumps(self._loading | ({"prefixes": prefixes} if prefixes else {}))
        with subprocess.Popen(
            [*command, self._folder, settings], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as process:

            def send(line: bytes) -> Iterator[object]:
                process.stdin.write(line)
                while not (dots := os.read(process.stdout.fileno(), 4096)).endswith(b"\n"):
                    if not dots:
                        raise SystemExit(f"{command[-1]} gave no answer")
                    yield dots
                yield dots

            def ask(request: Request) -> Callable[[], Iterator[object]]:
                line = json.dumps(describe(request) | request.options | self._feature.options).encode() + b"\n"
                return lambda: send(line)

            yield ask

    def cpp(self) -> contextlib.AbstractContextManager[Ask]:
        def describe(request: Request) -> Json:
            side = {"side": Image.open(request.image).width} if request.image else {}
            return {"prompt": self._ids(request.system) + self._ids(request.text), **side}

        return self._answerer([self._program], [*map(self._ids, self._systems.values())], describe)

    def python(self) -> contextlib.AbstractContextManager[Ask]:
        return self._answerer(
            [sys.executable, Path(__file__).with_name("answer.py")],
            [*map(opening, self._systems.values())],
            lambda request: {"prompt": request.messages(lambda path: {"type": "image", "image": str(path)})},
        )

    @contextlib.contextmanager
    def cli(self) -> Iterator[Ask]:
        def run(request: Request) -> Iterator[object]:
            given = request.options | self._feature.options | {"image": request.image}
            command = [sys.executable, "-m", "taut", "run", self._folder, request.text, "--quiet", "--ignore-eos"]
            command += [*self._flags(), *flags(given)]
            with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
                yield from iter(lambda: os.read(process.stdout.fileno(), 4096), b"")
            if process.returncode:
                raise SystemExit("taut run failed")

        yield lambda request: lambda: run(request)

    @contextlib.contextmanager
    def http(self) -> Iterator[Ask]:
        def image_part(path: Path) -> Json:
            url = "data:image/jpeg;base64," + base64.b64encode(path.read_bytes()).decode()
            return {"type": "image_url", "image_url": {"url": url}}

        with server(self._folder, [*self._flags(), *(f"--prefix={text}" for text in self._systems.values())]) as port:
            connection = http.client.HTTPConnection("127.0.0.1", port(), timeout=600)

            def send(body: bytes) -> Iterator[object]:
                connection.request("POST", "/v1/chat/completions", body, {"content-type": "application/json"})
                events = (json.loads(line[5:]) for line in connection.getresponse() if b"{" in line)
                next(events)["choices"]  # The role comes before the model has run.
                return (event["choices"] for event in events)

            def ask(request: Request) -> Callable[[], Iterator[object]]:
                fields = {"messages": request.messages(image_part), "stream": True, "ignore_eos": True}
                body = json.dumps(fields | request.options | (self._feature.over_http or self._feature.options))
                return lambda: send(body.encode())

            yield ask


def time_answer(send: Callable[[], Iterator[object]], new_tokens: int) -> tuple[float, float]:
    """Milliseconds to the first token, and for each after it."""
    start = time.perf_counter()
    times = [1e3 * (time.perf_counter() - start) for _ in send()]
    return times[0], (times[-1] - times[0]) / (new_tokens - 1)


def measure(setup: Setup, interface: str, runs: int) -> str:
    first_request, launched = setup.request(SIZES[0], 0), time.perf_counter()
    with {"C++": setup.cpp, "Python": setup.python, "CLI": setup.cli, "HTTP": setup.http}[interface]() as ask:
        send, waited = ask(first_request), time.perf_counter() - launched
        first, later = time_answer(send, SIZES[0].new_tokens)
        row = f"{waited + first / 1e3:10.2f}"
        if interface == "CLI":
            _, large = time_answer(ask(setup.request(SIZES[1], 0)), SIZES[1].new_tokens)
            return f"{row}{later:20.3f}{large:20.3f}"
        for size in SIZES:
            times = [time_answer(ask(setup.request(size, 1 + turn)), size.new_tokens) for turn in range(runs)]
            row += "{:10.2f}{:10.3f}".format(*map(statistics.median, zip(*times, strict=True)))
        return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="bench/answer in a build folder")
    parser.add_argument("model", help=f"a checkpoint, or one of {', '.join(SHAPES)}")
    parser.add_argument("--vision", help="a checkpoint that takes images; by default a shape gets a seeded tower")
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=FEATURES)
    parser.add_argument("--interfaces", nargs="+", default=Feature().interfaces.split())
    parser.add_argument("--device", default="auto")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--checkpoints", type=Path, help="keep and reuse a seeded checkpoint here")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        name, store = arguments.model, arguments.checkpoints or Path(scratch)
        folder = seeded_checkpoint(SHAPES[name], store / name) if name in SHAPES else find_checkpoint(name)
        headings = "".join(f"{f'{size.prompt_tokens} + {size.new_tokens} tokens':>20}" for size in SIZES)
        print(f"{name:30}{headings}\n{'start-up s':>30}" + f"{'first ms':>10}{'then ms':>10}" * len(SIZES))
        for feature in arguments.features:
            source = folder
            if feature == "image" and arguments.vision:
                source = find_checkpoint(arguments.vision)
            elif feature == "image":
                from vision import TOWERS, add_tower

                source = add_tower(folder, TOWERS.get(name, TOWERS["qwen2.5-3b"]), Path(scratch, "vision"))
            setup = Setup(feature, source, Path(scratch), arguments)
            for interface in FEATURES[feature].interfaces.split():
                if interface in arguments.interfaces:
                    print(f"{feature:12}{interface:8}{measure(setup, interface, arguments.runs)}", flush=True)


if __name__ == "__main__":
    main()
