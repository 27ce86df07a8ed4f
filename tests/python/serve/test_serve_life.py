"""The queue, clients who leave, and the server's own start and end."""

import asyncio
import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import COMMAND, openai, serve, until, user

import taut
from taut.serve.app import create_app
from taut.serve.config import ServerConfig

ENDLESS = {"messages": user("go"), "ignore_eos": True}
LONG_ANSWERS = ["--context", 500_000, "--default-max-tokens", 500_000]


@contextlib.contextmanager
def hanging(server, body, in_flight):
    """A request whose answer is never read, and whose client leaves at the end."""
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"content-type": "application/json"})
        until(lambda: server.metric("requests_in_flight") == in_flight)
        yield connection


@pytest.mark.parametrize(
    "body",
    [ENDLESS, ENDLESS | {"stream": True}, ENDLESS | {"messages": user("x" * 400_000)}],
    ids=["unstreamed", "streamed", "in prefill"],
)
def test_a_disconnect_frees_the_model(babbler, body):
    started, cancelled = babbler.metric("queue_seconds_count"), babbler.metric('answers_total{outcome="cancelled"}')
    with hanging(babbler, body, 1):
        until(lambda: babbler.metric("queue_seconds_count") > started)
    assert babbler.chat("hi", max_tokens=2).usage.completion_tokens == 2
    assert babbler.metric('answers_total{outcome="cancelled"}') == cancelled + 1


def test_the_queue_is_bounded_and_a_disconnect_cancels_no_other(babbler):
    options = {"max_tokens": 20, "temperature": 1, "seed": 3}
    expected = babbler.chat("hi", **options).choices[0].message.content
    with ThreadPoolExecutor() as pool:
        with babbler.chat("go", stream=True, extra_body={"ignore_eos": True}) as running:
            with hanging(babbler, ENDLESS, 2):
                patient = pool.submit(babbler.chat, "hi", **options)
                until(lambda: babbler.metric("requests_in_flight") == 3)
                with pytest.raises(openai.RateLimitError, match="2 are waiting"):
                    babbler.chat("hi")
                assert babbler.http.get("/health").status_code == 200
            until(lambda: babbler.metric("requests_in_flight") == 2)
            assert not next(running).choices[0].finish_reason
            assert not patient.done()
        assert patient.result().choices[0].message.content == expected


def test_a_bad_request_does_not_wait_for_its_turn(babbler):
    with hanging(babbler, ENDLESS, 1):
        for change in ({"top_p": 7}, {"messages": user("x" * 500_001)}):
            assert babbler.post(ENDLESS | change).status_code == 400


def test_a_client_who_stops_reading_holds_nobody_up(babbler):
    # Far more than the sockets' buffers hold.
    body = ENDLESS | {"stream": True, "max_tokens": 6000, "logprobs": True, "top_logprobs": 20}
    with hanging(babbler, body, 1) as connection:
        assert babbler.chat("hi", max_tokens=2).usage.completion_tokens == 2
        assert connection.getresponse().read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(("whole", "status"), [(False, 408), (True, 200)], ids=["upload", "download"])
def test_a_stalled_client_is_let_go(reciter_folder, monkeypatch, whole, status):
    monkeypatch.setattr("taut.serve.body.UPLOAD_SECONDS", 0.1)
    monkeypatch.setattr("taut.serve.generation_response.DOWNLOAD_SECONDS", 0.1)
    app = create_app(taut.Model(reciter_folder, "cpu", threads=1), ServerConfig("any", queue=0))
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    arriving, sent = [{"type": "http.request", "body": b'{"prompt": "1"}', "more_body": not whole}], []

    async def receive():
        return arriving.pop() if arriving else await asyncio.Future()

    async def send(message):
        sent.append(message)
        await asyncio.Future()

    asyncio.run(asyncio.wait_for(app(scope, receive, send), 30))
    assert [message["status"] for message in sent] == [status]


def test_sigterm_drains(babbler_folder):
    with serve(babbler_folder, *LONG_ANSWERS, "--max-sequences", 1) as server, ThreadPoolExecutor() as pool:
        with hanging(server, ENDLESS, 1):
            waiting = pool.submit(server.gathered, "hi", max_tokens=50, extra_body={"ignore_eos": True})
            until(lambda: server.metric("requests_in_flight") == 2)
            server.process.terminate()
        assert waiting.result().choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0


def test_draining_has_an_end(babbler_folder):
    with serve(babbler_folder, "--drain-seconds", 0, *LONG_ANSWERS, "--max-sequences", 3) as server:
        streams = [server.chat("go", stream=True, extra_body={"ignore_eos": True}) for _ in range(3)]
        server.process.terminate()
        for stream in streams:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert server.process.wait(60) == 0


def test_faults_at_the_start(folder):
    def fault(*options):
        result = subprocess.run([*COMMAND, folder, *options], capture_output=True, text=True, timeout=60)
        assert result.returncode == 1
        return result.stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in fault("--port", str(taken.getsockname()[1]))
    assert "API key is empty" in fault("--api-key", "")
    assert "no tokenizer.json" in fault("--port", "0")


def test_a_directory_name_that_is_not_utf_8(reciter_folder, tmp_path, monkeypatch):
    name = os.fsdecode(b"mod\xe8le")
    shutil.copytree(reciter_folder, tmp_path / name)
    monkeypatch.setenv("HOME", str(tmp_path))
    with serve(f"~/{name}") as server:
        assert [model.id for model in server.client.models.list()] == ["mod\ufffdle"]
