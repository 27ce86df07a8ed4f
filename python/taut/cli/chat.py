"""The interactive chat of `taut run`."""

import contextlib
import re
import select
import sys

import taut
from taut.cli import terminal
from taut.cli.session import Session
from taut.messages import Message

COMMANDS = {
    "/clear": "forgets the conversation",
    "/image FILE": "adds a picture to the next question",
    "/help": "lists these commands",
    "/exit": "leaves, as Ctrl-D does",
}
COMMAND_PATTERN = re.compile(r"(/[\w?]+)|(/image)[ \t]+(.+)")
PASTE_TIMEOUT_SECONDS = 0.02
"""Input that follows a line sooner than this was pasted with it."""
ANSWER_CONTEXT_FRACTION = 0.25
"""Old turns are dropped to leave this much of the context to the answer, or max_tokens if that is less."""


class Chat:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._history: list[Message] = []
        """Pairs of a question and its answer."""
        self._pending_images = session.initial_images

    def run(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # Gives input() editing and history.

            readline.parse_and_bind("set enable-bracketed-paste on")
        terminal.note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        while (text := _read_message()) != "/exit":
            try:
                if match := COMMAND_PATTERN.fullmatch(text):
                    self._run_command(match[1] or match[2], match[3])
                elif text:
                    self._answer_question(text)
            except taut.Error as error:
                terminal.report("error", error)

    def _run_command(self, name: str, argument: str | None) -> None:
        if name == "/clear":
            self._history, self._pending_images = [], self._session.initial_images
        elif name == "/image":
            if not argument:
                raise taut.Error("/image needs a file: /image FILE")
            # Terminals quote the name of a file that is dropped on them.
            self._pending_images = [*self._pending_images, self._session.load_image(argument.strip(" '\""))]
        elif name in ("/help", "/?"):
            for usage, description in COMMANDS.items():
                terminal.note(f"{usage}: {description}")
        else:
            raise taut.Error(f"unknown command {name}; the commands are {', '.join(COMMANDS)}")

    def _answer_question(self, text: str) -> None:
        question = self._session.create_question(text, self._pending_images)
        try:
            history = self._fit_history(question)
        except taut.ContextOverflow as error:
            if not self._pending_images:
                raise
            self._pending_images = []  # They would make every later question fail too.
            raise taut.ContextOverflow(f"{error}. The question's images were removed") from error
        if dropped_count := (len(self._history) - len(history)) // 2:
            terminal.note(
                f"taut: dropped the oldest {dropped_count} of {len(self._history) // 2} turns "
                f"to fit the context of {self._session.model.context} tokens"
            )
        answer = self._session.write_answer([*self._session.system_messages, *history, question], self._pending_images)
        self._history, self._pending_images = [*history, question, {"role": "assistant", "content": answer}], []

    def _fit_history(self, question: Message) -> list[Message]:
        """The latest turns that leave space for the answer. Raises ContextOverflow if `question` alone is too long."""
        model, max_tokens = self._session.model, self._session.max_tokens
        reserved_count = int(model.context * ANSWER_CONTEXT_FRACTION)
        limit = model.context - (reserved_count if max_tokens is None else min(max_tokens, reserved_count))

        def count_tokens(history: list[Message]) -> int:
            return len(model.encode([*self._session.system_messages, *history, question]))

        for start in range(0, len(self._history), 2):
            with contextlib.suppress(taut.ContextOverflow):
                if count_tokens(self._history[start:]) <= limit:
                    return self._history[start:]
        if (token_count := count_tokens([])) >= model.context:
            raise taut.ContextOverflow(
                f"the prompt has {token_count} tokens without any earlier turn, but the context holds {model.context} "
                "with the answer; shorten the question or start with a larger --context"
            )
        return []


def _read_message() -> str:
    """One typed line, or all lines of a paste. Ctrl-C discards it, and Ctrl-D gives "/exit"."""
    lines: list[str] = []
    try:
        lines.append(input("> "))
        # Without bracketed paste, in the terminal or in readline, a paste arrives as separate lines.
        is_command = COMMAND_PATTERN.fullmatch(lines[0].strip())
        while not is_command and select.select([sys.stdin], [], [], PASTE_TIMEOUT_SECONDS)[0]:
            lines.append(input())
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return ""
    except EOFError:
        print(file=sys.stderr)
        if not lines:
            return "/exit"
    except UnicodeError as error:
        terminal.report("error", f"the input is not {sys.stdin.encoding} text: {error}")
        return ""
    return "\n".join(lines).replace("\r\n", "\n").replace("\r", "\n").strip()
