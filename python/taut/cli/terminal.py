"""What the commands read and write. Answers go to stdout, and all else to stderr."""

import contextlib
import os
import select
import stat
import sys
from collections.abc import Callable, Iterator

import taut

MAX_PIPED_CHARACTERS = 64_000_000
# A model must not be able to send the terminal commands.
CONTROLS = {code: None for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\t\n"}


def note(text: str) -> None:
    print(" ".join(text.split()).translate(CONTROLS), file=sys.stderr, flush=True)


def report(level: str, message: object) -> None:
    note(f"taut: {level}: {message}")


def write_answer(text: str) -> None:
    sys.stdout.buffer.write((text.translate(CONTROLS) if sys.stdout.isatty() else text).encode())
    sys.stdout.buffer.flush()


def stdin_is_piped() -> bool:
    """Whether it is a pipe, a file, or a socket, which Node.js and sshd give their child processes."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)


def read_stdin() -> str:
    os.set_blocking(sys.stdin.fileno(), True)  # A non-blocking read would end at the data that has arrived so far.
    if not select.select([sys.stdin], [], [], 1)[0]:
        note("taut: waiting for standard input")
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            text = stdin.read(MAX_PIPED_CHARACTERS + 1)
    except UnicodeError as error:
        raise taut.Error(f"standard input is not UTF-8 text: {error}") from error
    if "\0" in text:
        raise taut.Error("standard input is not UTF-8 text: it holds zero bytes, as UTF-16 and binary files do")
    if len(text) > MAX_PIPED_CHARACTERS:
        raise taut.Error(f"standard input has more than {MAX_PIPED_CHARACTERS} characters")
    return text


@contextlib.contextmanager
def load_progress() -> Iterator[Callable[[int, int], None] | None]:
    """On a terminal, a bar that appears with the first report, after the download's own."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    bar = Progress("loading", BarColumn(), DownloadColumn(), console=Console(stderr=True), transient=True)
    task = bar.add_task("")

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield update
    finally:
        bar.stop()
