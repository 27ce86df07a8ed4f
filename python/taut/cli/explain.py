"""Gives the cause and remedy of a CUDA or HIP error. Exits with 1 if it knows none, and 2 if there is no text."""

import argparse
import sys

from taut._native import graph as native
from taut.cli import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="*", help="the error message (default: standard input)")


def main(arguments: argparse.Namespace) -> int:
    texts = [" ".join(arguments.text).encode(errors="replace")]
    # Logs are read by the line and as bytes, since they can be huge and need not be valid text.
    lines = sys.stdin.buffer if not arguments.text and sys.stdin and not sys.stdin.isatty() else texts
    found: dict[str, str] = {}
    has_text = False
    for line in lines:
        has_text = has_text or bool(line.strip())
        found |= {
            name: f"{name}\n  cause:  {cause}\n  remedy: {remedy}" for name, cause, remedy in native.explain(line)
        }
    if not has_text:
        terminal.report("error", "give the error message as an argument, or pipe it in")
        return 2
    if not found:
        terminal.note("taut: the text holds no CUDA or HIP error that Taut knows")
        return 1
    print("\n\n".join(found.values()))
    return 0
