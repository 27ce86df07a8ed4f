"""The chat of `taut run`, on a pseudo-terminal."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

from checkpoints import edit_json
from scripted import EOS, write_reciter
from vision_checkpoints import picture

TEMPLATE_TOKEN_COUNT = 19
"""What the template puts around one message."""
PROMPT_PATTERN = re.compile(r"(?:\n|\x1b\[\?2004h)> \Z")


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process = descriptor, process

    def read_until(self, pattern):
        output = b""
        while not re.search(pattern, output.decode(errors="replace")):
            assert select.select([self.descriptor], [], [], 60)[0], output
            output += os.read(self.descriptor, 65536)
        return output.decode(errors="replace")

    def send(self, text):
        """Types `text` and Enter, and returns the output up to the next prompt."""
        os.write(self.descriptor, f"{text}\r".encode())
        return self.read_until(PROMPT_PATTERN)

    def count_prompt_tokens(self, text):
        """For each answer that `text` causes."""
        return [int(count) for count in re.findall(r"prompt (\d+) tokens", self.send(text))]


@contextlib.contextmanager
def start_chat(*arguments):
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "taut", "run", "--device", "cpu", *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment) as process:
        try:
            chat = Terminal(controller, process)
            chat.read_until(PROMPT_PATTERN)
            yield chat
            os.write(controller, b"/exit\r")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(controller)
            os.close(terminal)


@pytest.fixture(scope="module")
def scripted_chat(tmp_path_factory):
    directory = write_reciter(tmp_path_factory.mktemp("scripted"), [*":héy\x1b".encode(), EOS])
    with start_chat(directory, "--context", 120) as chat:
        yield chat


@pytest.fixture
def chat(scripted_chat):
    scripted_chat.send("/clear")
    return scripted_chat


def test_turns_accumulate_until_clear(chat):
    assert "héy\r\n[cpu" in chat.send("one")  # Without the escape character.
    assert "prompt 49 tokens (27 cached" in chat.send("two")
    chat.send("/clear")
    assert "prompt 22 tokens (7 cached" in chat.send("six")


@pytest.mark.parametrize("bracketed", [False, True])
def test_a_paste_is_one_message(chat, bracketed):
    if bracketed and "libedit" in pytest.importorskip("readline").__doc__:
        pytest.skip("libedit has no bracketed paste")
    text = "one\r\r/exit\r\tfour"
    pasted = f"\x1b[200~{text}\x1b[201~" if bracketed else text
    assert chat.count_prompt_tokens(pasted) == [TEMPLATE_TOKEN_COUNT + len(text)]


def test_old_turns_are_dropped_when_the_context_is_full(chat):
    assert [chat.count_prompt_tokens(text) for text in ("one", "two", "six")] == [[22], [49], [76]]
    for _ in range(3):
        output = chat.send("ten")
        assert "dropped the oldest 1 of 3 turns to fit the context of 120 tokens" in output
        assert "héy\r\n" in output
        assert "prompt 76 tokens" in output
    assert "dropped the oldest 3 of 3 turns" in chat.send("x" * 90)


def test_a_question_that_cannot_fit_leaves_the_history(chat):
    chat.send("one")
    assert "error: the prompt has 129 tokens without any earlier turn, but the context holds 120" in chat.send(
        "x" * 110
    )
    assert chat.count_prompt_tokens("two") == [49]


def test_commands_do_not_reach_the_model(chat):
    assert re.findall(r"(/\w+).*: ", chat.send("/help")) == ["/clear", "/image", "/help", "/exit"]
    assert "error: unknown command /claer; the commands are /clear, " in chat.send("/claer")
    assert "error: /image needs a file" in chat.send("/image")
    assert chat.count_prompt_tokens("/etc is what?") == [TEMPLATE_TOKEN_COUNT + 13]


def test_ctrl_c_stops_only_the_answer(text_folder):
    edit_json(text_folder / "config.json", max_position_embeddings=2**20)
    with start_chat(text_folder, "--ignore-eos", "--context", 1_000_000, "--temperature", 1) as chat:
        os.write(chat.descriptor, b"hi\r")
        chat.read_until(r"(?s).{60}")
        chat.process.send_signal(signal.SIGINT)
        assert "tokens/s" in chat.read_until(r"tokens/s\]\r\n.*> \Z")


def test_images(seeded_vision, tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b c.webp", tmp_path / "large.png"]
    for path, size in zip(paths, [(90, 60), (60, 140), (336, 336)], strict=True):
        picture(*size).save(path)
    with start_chat(seeded_vision("qwen2_5_vl"), "--image", paths[0], "--max-tokens", 0, "--context", 150) as chat:
        assert "image 84 x 56; prompt 27 " in chat.send("a")
        assert "error: cannot read the image 'absent'" in chat.send("/image absent")
        chat.send(f"/image '{paths[1]}' ")
        assert "image 56 x 140; prompt 59 " in chat.send("b")
        chat.send(f"/image {paths[2]}")
        assert "The question's images were removed" in chat.send("c")
        assert "bfloat16; prompt 79 " in chat.send("c")
        chat.send("/clear")
        assert "image 84 x 56; prompt 27 " in chat.send("d")
