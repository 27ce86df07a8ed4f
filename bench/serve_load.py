"""Measures `taut serve` under load: throughput with many streaming clients, and a soak of mixed requests."""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import re
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import taut
from serve import question, server
from taut.bench.seeded import seeded_checkpoint
from taut.bench.shapes import SHAPES
from taut.bench.timing import flags

Json = dict[str, Any]
CHAT_PATH = "/v1/chat/completions"
# It cannot be completed within a run, so every answer has the same number of tokens.
RECORD = {"properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}}, "type": "object"}
SCHEMA = {
    "type": "array",
    "items": RECORD | {"required": ["name", "age"], "additionalProperties": False},
    "minItems": 999,
}
SOAK_KINDS = ["whole", "streamed", "schema", "responses", "messages", "bad", "slow", "abandoned", "half sent"]
HEALTH_INTERVAL_SECONDS = 0.05


def create_format(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


@contextlib.asynccontextmanager
async def open_request(
    port: int, path: str, body: Json | None, *, upload_delay: float | None = 0
) -> AsyncIterator[asyncio.StreamReader]:
    """A minimal client, which takes little CPU time from the server. With no `upload_delay`, half the body is sent."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body).encode() if body else b""
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    with contextlib.closing(writer):
        writer.write(head.encode() + content[: len(content) // 2])
        if upload_delay is not None:
            await asyncio.sleep(upload_delay)
            writer.write(content[len(content) // 2 :])
        yield reader


async def fetch(port: int, path: str, body: Json | None = None, delay: float = 0) -> tuple[int, str]:
    """`delay` stalls both the upload and the download."""
    async with open_request(port, path, body, upload_delay=delay) as reader:
        await asyncio.sleep(delay)
        head, _, content = (await reader.read()).partition(b"\r\n\r\n")
    return int(head.split()[1]), content.decode()


async def measure_seconds(awaitables: Iterable[Awaitable[object]]) -> float:
    start = time.perf_counter()
    await asyncio.gather(*awaitables)
    return time.perf_counter() - start


async def measure_throughput(model: taut.Model, port: int, client_count: int, new: int, runs: int) -> None:
    options = {"max_tokens": new, "temperature": 0}

    async def stream_in_process(seed: int) -> None:
        async for _ in model.stream(question(seed), ignore_eos=True, **options):
            pass

    def create_http_client(fields: Json) -> Callable[[int], Awaitable[None]]:
        async def stream_over_http(seed: int) -> None:
            body = {"messages": question(seed), "stream": True, "stream_options": {"include_usage": True}}
            _, content = await fetch(port, CHAT_PATH, body | options | fields)
            if f'"completion_tokens":{fields.get("max_tokens", new)},' not in content:
                raise SystemExit(f"an answer has an unexpected length: {content[-500:]}")

        return stream_over_http

    # One prompt throughout, so that after the first request its prefill is cached.
    plain, constrained = ({"max_tokens": 1} | fields for fields in ({}, create_format(SCHEMA)))
    times = [await measure_seconds([create_http_client(fields)(0)]) for fields in (plain, plain, constrained)]
    print(f"the first request with a schema takes {1e3 * (times[2] - times[1]):.0f} ms more than one without")

    clients = {"in process": stream_in_process, "HTTP": create_http_client({"ignore_eos": True})}
    clients["HTTP, schema"] = create_http_client(create_format(SCHEMA))
    seconds = collections.defaultdict(list)
    await measure_seconds([stream_in_process(0)])
    for _ in range(runs):
        for name, client in clients.items():
            seconds[name].append(await measure_seconds(client(0) for _ in range(client_count)))
    rates = {name: client_count * new / statistics.median(values) for name, values in seconds.items()}
    for name, rate in rates.items():
        print(f"{name:14}{rate:10.1f} tokens/s{rate / rates['in process']:8.1%}")


async def send_soak_request(port: int, number: int) -> str:
    """A schema makes each complete answer spell its own request's number. Returns the request's kind."""
    generator = random.Random(number)
    kind, schema = generator.choice(SOAK_KINDS), {"const": number}
    messages = [{"role": "user", "content": f"Say {number}"}]
    path, body = CHAT_PATH, {"messages": messages, "stream": kind == "streamed"} | create_format(schema)
    if kind in ("abandoned", "half sent"):
        body = {"messages": messages, "stream": number % 2 == 0, "ignore_eos": True}
        async with open_request(port, path, body, upload_delay=0 if kind == "abandoned" else None):
            await asyncio.sleep(generator.random())
        return kind
    if kind == "whole":  # Here logit_bias selects the answer, so that no mask is involved.
        text = str(number % 10)
        (token,) = json.loads((await fetch(port, "/tokenize", {"content": text}))[1])["tokens"][-1:]
        body = {"messages": messages, "max_tokens": 1, "logit_bias": {token: 100}}
    elif kind == "responses":
        path, body = "/v1/responses", {"input": messages, "text": {"format": {"type": "json_schema", "schema": schema}}}
    elif kind == "messages":
        path, body = "/v1/messages", {"messages": messages, "output_format": {"type": "json_schema", "schema": schema}}
    elif kind == "bad":
        large_prompt = {"messages": [{"role": "user", "content": " " * 1_000_000}]}
        body |= generator.choice([{"top_p": 7}, {"n": 0}, create_format({"type": 1}), large_prompt])
    status, content = await fetch(port, path, body, generator.random() if kind == "slow" else 0)
    answer = "".join(re.findall(r'"(?:content|text)":"([^"]*)"', content))
    expected = (400, "") if kind == "bad" else (200, text if kind == "whole" else str(number))
    if (status, answer) != expected:
        raise SystemExit(f"request {number} ({kind}) expected {expected}, got {status} {content[:500]}")
    return kind


async def run_soak(port: int, client_count: int, request_count: int) -> None:
    health_seconds, kinds = [], collections.Counter()

    async def poll_health() -> None:
        while True:
            health_seconds.append(await measure_seconds([fetch(port, "/health")]))
            await asyncio.sleep(HEALTH_INTERVAL_SECONDS)

    async def run_client(numbers: Iterable[int]) -> None:
        for number in numbers:
            kinds.update([await send_soak_request(port, number)])

    polling = asyncio.create_task(poll_health())
    for quarter in range(4):
        numbers = iter(range(quarter * request_count // 4, (quarter + 1) * request_count // 4))
        await asyncio.gather(*(run_client(numbers) for _ in range(client_count)))
        metrics = {"taut_requests_in_flight": "1"}
        while float(metrics["taut_requests_in_flight"]):
            await asyncio.sleep(0.5)
            metrics = dict(re.findall(r"^(\w+) (\S+)$", (await fetch(port, "/metrics"))[1], re.MULTILINE))
        resident_mib = float(metrics["process_resident_memory_bytes"]) / 2**20
        print(f"{kinds.total()} requests: {resident_mib:.1f} MiB resident, {metrics['process_open_fds']} descriptors")
    polling.cancel()
    percentiles = statistics.quantiles([1e3 * seconds for seconds in health_seconds], n=100)
    print(dict(kinds))
    print(f"/health: median {percentiles[49]:.1f} ms, p99 {percentiles[98]:.1f}, max {1e3 * max(health_seconds):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["throughput", "soak"])
    parser.add_argument("model", help=f"a checkpoint directory or hub name, or one of {', '.join(SHAPES)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--clients", type=int, help="default: 32 for throughput, 64 for soak")
    parser.add_argument("--new", type=int, default=256, help="tokens in an answer, for throughput")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--requests", type=int, default=3000, help="for soak")
    parser.add_argument("--checkpoints", type=Path, help="keep and reuse a seeded checkpoint here")
    arguments = parser.parse_args()
    is_soak = arguments.mode == "soak"
    client_count, context = arguments.clients or (64 if is_soak else 32), 256 + arguments.new
    settings = {"device": arguments.device, "threads": arguments.threads, "context": context}
    if not is_soak:
        settings |= {"max_sequences": client_count, "cache_tokens": client_count * context}
    with tempfile.TemporaryDirectory() as scratch:
        name, store = arguments.model, arguments.checkpoints or Path(scratch)
        source = seeded_checkpoint(SHAPES[name], store / name) if name in SHAPES else name
        with server(source, flags(settings)) as get_port:
            if is_soak:
                asyncio.run(run_soak(get_port(), client_count, arguments.requests))
                return
            model = taut.Model(source, **settings)
            print(
                f"{name} on {model.kernels}, {client_count} x {arguments.new} new tokens, medians of {arguments.runs}"
            )
            asyncio.run(measure_throughput(model, get_port(), client_count, arguments.new, arguments.runs))


if __name__ == "__main__":
    main()
