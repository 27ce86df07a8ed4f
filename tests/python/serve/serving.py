"""`taut serve` as a process on loopback, and OpenAI's client for it."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import httpx
import pytest

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")
streaming = pytest.importorskip("openai.lib.streaming.chat")

COMMAND = [sys.executable, "-m", "taut", "serve"]


def user(content):
    return [{"role": "user", "content": content}]


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Server:
    def __init__(self, process, url, log):
        self.process, self.url, self.log = process, url, log
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0, timeout=60)

    def chat(self, content, **options):
        messages = user(content) if isinstance(content, str) else content
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The client calls this endpoint legacy.
            return self.client.completions.create(model="any", prompt=prompt, **options)

    def gathered(self, content, **options):
        """A streamed answer, as the client puts it together."""
        state = streaming.ChatCompletionStreamState()
        for chunk in self.chat(content, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def post(self, body, path="/v1/chat/completions", **headers):
        content = json.dumps(body) if isinstance(body, dict) else body
        return self.http.post(path, content=content, headers={"content-type": "application/json", **headers})

    def metric(self, name):
        found = re.search(rf"^(?:taut|process)_{re.escape(name)} (.+)", self.http.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0


@contextlib.contextmanager
def serve(folder, *options, device="cpu"):
    """Checks at the end that the server has logged nothing unforeseen, and leaves cleanly on SIGTERM."""
    command = [*COMMAND, folder, "--port", 0, "--threads", 1, "--device", device, *options]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stderr=log) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        read = Path(log.name).read_text
        try:
            until(lambda: process.poll() is not None or "/v1\n" in read())
            assert process.poll() is None, read()
            yield Server(process, re.search(r"(http://127\.0\.0\.1:\d+)/v1", read())[1], read)
            process.terminate()
            assert process.wait(60) == 0
            assert "Traceback" not in read(), read()
        finally:
            process.kill()
