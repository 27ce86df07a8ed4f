"""Streams a model's answer. Piped input follows the prompt; with neither, a chat starts."""

import argparse
import os
import sys

import taut
from taut.cli import terminal
from taut.cli.chat import Chat
from taut.cli.loading import add_loading_arguments
from taut.cli.session import SAMPLING_OPTIONS, Session
from taut.files import expand_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face Hub, a checkpoint directory or an engine.json")
    parser.add_argument("prompt", nargs="?")
    parser.add_argument(
        "--image",
        type=expand_path,
        action="append",
        default=[],
        metavar="FILE",
        help="a picture to ask about; repeatable",
    )
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--system", metavar="TEXT", help="a system message")
    framing.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no timings")

    sampling = parser.add_argument_group("generation (default: the checkpoint's settings)")
    for name, (kind, explanation) in SAMPLING_OPTIONS.items():
        sampling.add_argument("--" + name.replace("_", "-"), type=kind, metavar="N", help=explanation)
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="end the answer at this text; repeatable")
    sampling.add_argument("--ignore-eos", action="store_true", help="run past the end-of-text tokens")

    add_loading_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    text = _read_prompt(arguments)
    for path in arguments.image:
        if not os.path.exists(path):  # Before a load that may take minutes.
            raise taut.Error(f"there is no image file {str(path)!r}")
    session = Session(arguments)
    uses_template = session.model.has_chat_template and not arguments.raw
    if text is None:
        if not uses_template:
            raise taut.Error("a chat needs the model's chat template; give a prompt to continue instead")
        Chat(session).run()
        return
    messages = [*session.system_messages, session.create_question(text, session.initial_images)]
    session.write_answer(messages if uses_template or session.system_messages else text, session.initial_images)
    if session.was_interrupted:
        raise KeyboardInterrupt


def _read_prompt(arguments: argparse.Namespace) -> str | None:
    """None asks for a chat."""
    if arguments.prompt is None and sys.stdin and sys.stdin.isatty():
        return None
    piped = terminal.read_stdin() if terminal.stdin_is_piped() or (arguments.prompt is None and sys.stdin) else ""
    text = "\n\n".join(part for part in (arguments.prompt, piped if arguments.raw else piped.rstrip("\n")) if part)
    if not (text if arguments.raw else text.strip()):
        raise taut.Error("the prompt is empty")
    return text
