"""Who may call the server, and what a request can make it do."""

import json
import socket

import pytest
from PIL import Image
from serving import openai, serve, user

HELLO = {"messages": user("1")}
PAGE = "http://localhost:3000"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "127.0.0.1.rebound.example"}, 403),
        ({"origin": "https://site.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "localhost:8000", "origin": "http://localhost:8001"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "Application/JSON; charset=utf-8"}, 200),
    ],
)
def test_pages_in_a_browser_are_kept_out(reciter, headers, status):
    response = reciter.post(HELLO, **headers)
    assert (response.status_code, "error" in response.json()) == (status, status != 200)
    assert "access-control-allow-origin" not in response.headers


def test_the_key_and_allowed_pages(reciter_folder, monkeypatch):
    monkeypatch.setenv("TAUT_API_KEY", "secret")
    with serve(reciter_folder, "--allow-origin", PAGE) as server:
        assert server.chat("1").choices[0].finish_reason == "stop"
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="secre").models.list()
        assert [server.http.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert server.http.get("/").status_code == 200
        assert server.post(HELLO, "/v1/messages", **{"x-api-key": "secret"}).status_code == 200
        denied = server.post(HELLO, "/v1/messages", **{"x-api-key": "secre"}).json()
        assert (denied["type"], denied["error"]["type"]) == ("error", "authentication_error")
        assert server.post(HELLO, authorization=b"Bearer \xe9").status_code == 401

        preflight = {"origin": PAGE, "access-control-request-method": "POST"}
        assert server.http.options("/v1/completions", headers=preflight).headers["access-control-allow-origin"] == PAGE
        assert server.post(HELLO, origin=PAGE, host="proxy.example", authorization="Bearer secret").status_code == 200
        assert server.post(HELLO, origin="http://localhost:3001", authorization="Bearer secret").status_code == 403
        assert "secret" not in server.log()


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"\xef\xbb\xbf" + json.dumps(HELLO).encode(), 200),
        (json.dumps(HELLO).encode("utf-16"), 400),
        (b"", 400),
        (b"[]", 400),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        (b'{"messages": [{"role": "user", "content": "1"}], "temperature": NaN}', 400),
        (b'{"messages": [{"role": "user", "content": "1"}], "temperature": 1e999}', 400),
        (b"[" * 100_000, 400),
        (b"[" + b"0," * 1_040_000 + b"0]", 413),
        (b" " * 3_000_000, 413),
        (iter([b" " * 100_000] * 30), 413),
    ],
    ids=lambda value: str(value) if isinstance(value, int) else "",
)
def test_bodies(reciter, body, status):
    response = reciter.post(body)
    assert (response.status_code, "error" in response.json()) == (status, status != 200)


def test_an_image_is_neither_fetched_nor_read(reciter, tmp_path):
    path = tmp_path / "private.png"
    Image.new("RGB", (32, 32)).save(path)
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url in (f"http://127.0.0.1:{bait.getsockname()[1]}/a.png", str(path), path.as_uri()):
            with pytest.raises(openai.BadRequestError, match="must be a data: URL"):
                reciter.chat(user([{"type": "image_url", "image_url": {"url": url}}]))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
