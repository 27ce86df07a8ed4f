"""Decides who may use the server. A browser on the same machine reaches loopback too, on behalf of any site."""

import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from taut.serve import chat_page
from taut.serve.errors import ApiError

PUBLIC_PATHS = {"/health", *chat_page.FILES}


def get_api_key(headers: Headers) -> str | None:
    """The bearer token or x-api-key that the client sent, whether or not the server requires one."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else headers.get("x-api-key")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: Collection[str] = ()
    """Names that the server may be reached by, besides localhost and IP addresses."""
    origins: Collection[str] = ()
    """Sites whose pages may call it."""

    def check(self, path: str, headers: Headers) -> None:
        origin = headers.get("origin")
        own_origins = [f"{scheme}://{headers.get('host', '').lower()}" for scheme in ("http", "https")]
        if origin is not None and origin not in self.origins and origin not in own_origins:
            raise ApiError(f"pages from {origin!r} may not call this server; see --allow-origin", status=403)
        if self.api_key is None:
            self._check_host(headers.get("host", "localhost"))
        elif path not in PUBLIC_PATHS:
            key = get_api_key(headers)
            if key is None or not hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()):
                raise ApiError(
                    "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
                    status=401,
                    code="invalid_api_key",
                    headers={"WWW-Authenticate": "Bearer"},
                )

    def _check_host(self, host: str) -> None:
        """A site can point its own name at this machine, and its pages then count as the server's own."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
        if name == "localhost" or name in self.hosts:
            return
        try:
            ipaddress.ip_address(name)
        except ValueError:
            raise ApiError(f"the server is not known as {name!r}; see --allow-host", status=403) from None


class AuthMiddleware:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["type"] == "http":
                self._access.check(scope["path"], Headers(scope=scope))
        except ApiError as error:
            app = error.to_response(scope)
        await app(scope, receive, send)
