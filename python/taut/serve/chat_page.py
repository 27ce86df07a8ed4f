"""Serves the chat page. Its files are static, and its policy forbids any other source."""

from importlib import resources

from fastapi import FastAPI, Response

FILES = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_chat_page(app: FastAPI) -> None:
    def add_file(path: str, content: bytes, media_type: str) -> None:
        @app.get(path)
        async def get_file() -> Response:
            return Response(content, media_type=media_type, headers=HEADERS)

    for path, (name, media_type) in FILES.items():
        add_file(path, (resources.files("taut.serve") / "static" / name).read_bytes(), media_type)
