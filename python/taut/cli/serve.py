"""Serves a model through OpenAI's and Anthropic's HTTP APIs, with continuous batching."""

import argparse
import asyncio
import contextlib
import gc
import ipaddress
import os
import resource
import signal
import socket
import sys
from typing import cast

import uvicorn

import taut
from taut.cli import terminal
from taut.cli.loading import add_loading_arguments, load_model
from taut.cli.values import whole_number
from taut.files import expand_path
from taut.options import Options
from taut.serve.access import Access
from taut.serve.app import create_app
from taut.serve.config import ServerConfig
from taut.serve.connections import IDLE_SECONDS, TimeoutProtocol
from taut.serve.log_setup import configure_logging

KEY_VARIABLE = "TAUT_API_KEY"
SAMPLING_OPTIONS = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
SAMPLING_OPTIONS |= dict.fromkeys(["repetition_penalty", "presence_penalty", "frequency_penalty"], float)
GIL_SWITCH_SECONDS = 0.001
"""While a thread preprocesses a large request, the event loop waits this long after each system call."""


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        # Requests that were cancelled still tell their clients why, which closing the loop would cut short.
        if cancelled := self.server_state.tasks:
            await asyncio.wait(cancelled, timeout=2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a checkpoint directory")
    parser.add_argument("--name", help="the model's name in the API (default: its hub name, or its directory's)")
    parser.add_argument("--quiet", action="store_true", help="log only the requests that the server fails")

    access = parser.add_argument_group("access")
    access.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    access.add_argument(
        "--port", type=whole_number(0, 65535), default=8000, metavar="N", help="0 for any (default: %(default)s)"
    )
    access.add_argument(
        "--api-key",
        default=os.environ.get(KEY_VARIABLE),
        metavar="KEY",
        help=f"required of every client; ${KEY_VARIABLE} does the same, and stays out of the process list",
    )
    for option, metavar, explanation in (
        ("--allow-host", "NAME", "a name that the server may be reached by without a key"),
        ("--allow-origin", "URL", "a site whose pages may call it, such as http://localhost:3000"),
    ):
        access.add_argument(option, action="append", default=[], metavar=metavar, help=f"{explanation}; repeatable")

    limits = parser.add_argument_group("limits")
    for option, least, default, explanation in (
        ("--default-max-tokens", 1, ServerConfig.default_max_tokens, "new tokens for a request without max_tokens"),
        ("--max-tokens-cap", 1, None, "new tokens for any request"),
        ("--queue", 0, ServerConfig.queue, "requests that may wait while --max-sequences others run"),
        ("--max-body-mb", 1, ServerConfig.max_body_mb, "MiB in a request"),
        ("--drain-seconds", 0, 60, "time that accepted requests get after SIGTERM"),
    ):
        kind = whole_number(least)
        limits.add_argument(option, type=kind, default=default, metavar="N", help=f"{explanation} (default: {default})")

    sampling = parser.add_argument_group("sampling", "defaults for requests, instead of the checkpoint's")
    for name, value_type in SAMPLING_OPTIONS.items():
        sampling.add_argument("--" + name.replace("_", "-"), type=value_type, metavar="N" if value_type is int else "X")
    add_loading_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    if arguments.api_key is not None and arguments.api_key.split() != [arguments.api_key]:
        raise taut.Error("the API key is empty or holds white space")
    hosts = {name.lower() for name in [arguments.host, *arguments.allow_host]}
    access = Access(arguments.api_key, hosts, {origin.lower().rstrip("/") for origin in arguments.allow_origin})
    # Bound first, so that a port in use is reported before a long load.
    with _bind(arguments.host, arguments.port) as listener:
        model = load_model(arguments)
        source = expand_path(arguments.model)
        name = arguments.name or (source.resolve().name if source.exists() else arguments.model)
        name = os.fsencode(name).decode(errors="replace")  # JSON cannot hold the bytes of a name that is not UTF-8.
        server_config = ServerConfig(
            name,
            access,
            arguments.queue,
            arguments.max_body_mb,
            cast(Options, {option: getattr(arguments, option) for option in SAMPLING_OPTIONS}),
            arguments.default_max_tokens,
            arguments.max_tokens_cap,
        )
        config = uvicorn.Config(
            create_app(model, server_config),
            http=TimeoutProtocol,
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=arguments.drain_seconds,
        )
        server = _Server(config)
        configure_logging(logs_requests=not arguments.quiet)
        _raise_descriptor_limit()
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        # Once it has drained, uvicorn raises the signal again for this handler.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(config.backlog)
        address, port = listener.getsockname()[:2]
        if not (access.api_key or ipaddress.ip_address(address).is_loopback):
            terminal.report("warning", f"there is no API key, so anyone who reaches {address} can use the model")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        terminal.note(f"serving {name} on {model.device}, with a context of {model.context} tokens, at {url}")
        gc.freeze()  # A full collection would walk all that has been imported, in the middle of an answer.
        server.run([listener])


def _raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 is less than a burst of connections can need."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _bind(host: str, port: int) -> socket.socket:
    try:
        # asyncio turns Nagle's delay off only for a socket that names its protocol, as these do.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise taut.Error(f"cannot listen on {host} port {port}: {error}") from error
    return listener
