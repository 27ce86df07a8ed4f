"""The operator's flags, the log, and the isolation of clients from each other."""

import asyncio
import contextlib
import json
import logging
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn
from fastapi import Response
from serving import openai, serve, until, user

import taut
from taut.serve.connections import TimeoutProtocol
from taut.serve.errors import ApiError
from taut.serve.log_setup import RateLimitFilter
from taut.serve.memory_budget import EXEMPT_BYTES, MemoryBudget

UNSTOPPED = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(babbler_folder):
    limits = ["--default-max-tokens", 5, "--max-tokens-cap", 9, "--max-sequences", 2, "--context", 500]
    with serve(babbler_folder, *limits, "--temperature", 2, "--top-k", 7, "--dtype", "float32") as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))


@pytest.mark.parametrize(("max_tokens", "expected"), [(None, 5), (7, 7), (100, 9)])
def test_token_limits(server, max_tokens, expected):
    answer = server.chat("go", max_tokens=max_tokens, **UNSTOPPED)
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (expected, "length")


def test_sampling_defaults_yield_to_the_request(server, babbler_folder):
    model = taut.Model(babbler_folder, "cpu", "float32", context=500)
    for given in ({}, {"temperature": 0}):
        expected = model.generate("go", **{"temperature": 2, "top_k": 7, **given}, seed=1, max_tokens=9).text
        assert server.complete("go", seed=1, max_tokens=9, **given).choices[0].text == expected


def test_the_log_has_a_line_for_each_request_and_no_prompt(server):
    server.http.get("/start")
    server.chat("private words", **UNSTOPPED)
    server.post({"messages": user("private words"), "bad\n\x1bname": 1})
    server.http.get("/health")
    server.http.get("/end%0Aforged")
    until(lambda: "/end" in server.log())
    _, success, failure, missing = server.log().partition('"/start"')[2].splitlines()
    counts = "prompt_tokens=32 cached_tokens=\\d+ completion_tokens=5 finish=length"
    timings = r"first_token_ms=\d+ tokens_per_second=[\d.]+ total_ms=\d+"
    assert re.fullmatch(rf'\S+ POST "/v1/chat/completions" status=200 {counts} {timings}', success)
    assert "status=400" in failure and "is not supported" in json.loads(failure.partition("error=")[2])
    assert r'GET "/end\nforged" status=404' in missing
    assert "private" not in server.log() and "\x1b" not in server.log()


def test_a_burst_of_40_requests_succeeds(server):
    with ThreadPoolExecutor(40) as pool:
        answers = list(pool.map(lambda index: server.chat(str(index), **UNSTOPPED), range(40)))
    assert [answer.usage.completion_tokens for answer in answers] == [5] * 40


def test_stalled_uploads_take_no_queue_slot(babbler):
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9\r\n"
    )
    with contextlib.ExitStack() as connections:
        for _ in range(17):
            connections.enter_context(connect(babbler)).sendall(head + b"\r\n{")
        assert babbler.chat("hi", max_tokens=2).usage.completion_tokens == 2


def test_huge_prompts_are_rejected_before_they_expand(server):
    resident_bytes = server.metric("resident_memory_bytes")
    for text, message in [
        (" " * 30_000_000, "characters"),
        ("<|eos|>" * 4_000_000, "characters"),
        ("<|eos|>" * 501, ""),
    ]:
        with pytest.raises(openai.BadRequestError, match=f"{message}.*context holds 500"):
            server.chat(text)
    with open(f"/proc/{server.process.pid}/status") as status:
        assert int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) * 1024 - resident_bytes < 200e6


def test_the_memory_budget_rejects_only_large_requests():
    budget = MemoryBudget(100)
    for _ in range(2):
        with budget.open_account() as reserve_first, budget.open_account() as reserve_second:
            reserve_first(EXEMPT_BYTES + 150)
            reserve_second(EXEMPT_BYTES)
            with pytest.raises(ApiError, match="other large requests"):
                reserve_second(1)


def test_exhausted_descriptors_are_logged_once(server):
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with connect(server):
        try:
            until(lambda: "out of system resource" in server.log())
        finally:
            resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
    assert server.chat("hi", **UNSTOPPED).usage.completion_tokens == 5
    assert server.log().count("out of system resource") == 1


def test_the_rate_limit_spares_the_request_log():
    rate_limit, records = RateLimitFilter(), [logging.makeLogRecord({"name": n}) for n in ("asyncio", "taut.requests")]
    assert [rate_limit.filter(record) for record in records * 2] == [True, True, False, True]


@pytest.mark.parametrize(
    "sent", [b"", b"GET / HTT", b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"], ids=["idle", "head", "unread"]
)
def test_stalled_connections_are_closed(monkeypatch, sent):
    monkeypatch.setattr("taut.serve.generation_response.DOWNLOAD_SECONDS", 0.3)
    monkeypatch.setattr("taut.serve.connections.IDLE_SECONDS", 0.3)
    config = uvicorn.Config(Response(bytes(32 << 20)), http=TimeoutProtocol, lifespan="off", log_config=None, port=0)
    server = uvicorn.Server(config)

    async def wait_until(condition):
        while not condition():
            await asyncio.sleep(0.01)

    async def stall_connection():
        serving = asyncio.create_task(server.serve())
        await wait_until(lambda: server.started)
        with socket.create_connection(server.servers[0].sockets[0].getsockname()) as client:
            client.sendall(sent)
            await wait_until(lambda: server.server_state.connections)
            await wait_until(lambda: not server.server_state.connections)
        server.should_exit = True
        await serving
        return server.server_state.total_requests

    assert asyncio.run(asyncio.wait_for(stall_connection(), 30)) == sent.endswith(b"\n")
