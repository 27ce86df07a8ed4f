"""The `taut` command."""

import argparse
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

import taut
from taut.cli.terminal import report

# Each is a module of this package, imported only when it is used.
COMMANDS = {
    "run": "answer a prompt, or chat",
    "serve": "serve a model through the OpenAI and Anthropic APIs",
    "bench": "time generation beside other engines",
    "doctor": "show the build, GPUs and settings, and test graph capture",
    "explain": "give the cause and remedy of a CUDA or HIP error",
}


def _parse(arguments: Sequence[str] | None) -> tuple[ModuleType, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="taut", description=taut.__doc__)
    parser.add_argument("--version", action="version", version=f"taut {taut.__version__}")
    parser.add_argument("command", choices=COMMANDS, help="; ".join(map(": ".join, COMMANDS.items())))
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see taut COMMAND --help").required = False
    outer = parser.parse_args(arguments)
    # Subparsers would not allow an option between the model and the prompt.
    command = importlib.import_module(f"{__name__}.{outer.command}")
    parser = argparse.ArgumentParser(prog=f"taut {outer.command}", description=command.__doc__)
    command.add_arguments(parser)
    return command, parser.parse_intermixed_args(outer.arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    command, parsed = _parse(arguments)
    warnings.showwarning = lambda message, *_, **__: report("warning", message)
    try:
        return int(command.main(parsed) or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        return 128 + signal.SIGPIPE
    except (taut.Error, OSError) as error:
        report("error", error)
        return 1
