"""`taut run` as a process."""

import re
import select
import signal
import socket
import subprocess
import sys
import time

import pytest

import taut
from checkpoints import edit_json
from scripted import EOS, write_reciter
from vision_checkpoints import picture, user

TAUT = [sys.executable, "-m", "taut", "run"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
CHAT_TOKENS = 19  # What the template puts around one message.


def run(*arguments, piped=None):
    source = {"stdin": subprocess.DEVNULL} if piped is None else {"input": piped}
    process = subprocess.run([*TAUT, *map(str, arguments)], **source, **PIPES, timeout=60)
    return process.returncode, process.stdout.decode(), process.stderr.decode()


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), [*":héy\x1b".encode(), EOS])


def test_one_shot(reciter, device):
    status, out, errors = run(reciter, "--device", device, "hi")
    assert (status, out) == (0, "héy\x1b\n")
    assert re.fullmatch(rf"\[{device}.*load .*prompt {CHAT_TOKENS + 2} tokens.*answer 6 tokens at .*\]\n", errors)


def test_options(reciter):
    assert run(reciter, "h", "--raw", "--stop", "y", "--quiet") == (0, "é\n", "")
    _, out, errors = run(reciter, "hi", "--max-tokens", 1, "--system", "be brief", "--dtype", "float16")
    assert out == "h\n"
    assert re.search(rf"float16.*prompt {CHAT_TOKENS + 2 + 17} tokens.*token limit reached", errors)


@pytest.mark.parametrize(
    ("arguments", "piped", "length"),
    [([], b"a\nb\n", 3), ([], b"\xef\xbb\xbfa\r\nb\r\n", 3), (["sum"], b"a\nb\n", 8), (["sum"], b"", 3)],
)
def test_pipe(reciter, arguments, piped, length):
    status, _, errors = run(reciter, *arguments, piped=piped)
    assert status == 0
    assert f"prompt {CHAT_TOKENS + length} tokens" in errors


def test_standard_input_is_a_non_blocking_socket(reciter):
    sender, receiver = socket.socketpair()
    receiver.setblocking(False)
    with sender, receiver, subprocess.Popen([*TAUT, reciter, "sum"], stdin=receiver, **PIPES) as process:
        sender.sendall(b"a\n")
        while select.select([receiver], [], [], 0)[0] and process.poll() is None:  # Until the first part is read.
            time.sleep(0.01)
        sender.sendall(b"b\n")
        sender.shutdown(socket.SHUT_WR)
        assert f"prompt {CHAT_TOKENS + 8} tokens".encode() in process.communicate(timeout=60)[1]


@pytest.mark.parametrize(
    ("arguments", "piped", "cause"),
    [
        ([""], None, "prompt is empty"),
        ([], None, "prompt is empty"),
        ([], b"\xff\xfeh\0", "not UTF-8"),
        (["a" * 50, "--context", 30], None, "context holds 30"),
        (["hi", "--top-p", 2], None, "top_p"),
        (["hi", "--device", "tpu"], None, "unknown device"),
        (["hi", "--image", "absent.png"], None, "no image file 'absent.png'"),
        (["hi", "--image", __file__], None, "takes no images|none of JPEG"),
    ],
)
def test_errors_are_one_line(reciter, arguments, piped, cause):
    status, out, errors = run(reciter, *arguments, piped=piped)
    assert (status, out) == (1, "")
    assert re.fullmatch(f"taut: error: .*({cause}).*\n", errors)


def start_endless(folder, *arguments):
    edit_json(folder / "config.json", max_position_embeddings=2**20)
    command = [*TAUT, folder, *arguments, "--ignore-eos", "--context", "1000000", "--temperature", "1"]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, **PIPES)


def test_ctrl_c(text_folder):
    process = start_endless(text_folder, "hi")
    process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 130
    assert re.fullmatch(r"\[.*tokens/s\]\n", errors)


def test_reader_goes_away(text_folder):
    with start_endless(text_folder, "hi") as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 141)


@pytest.fixture
def photos(tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b c.webp"]
    picture(90, 60).save(paths[0])
    picture(60, 140).save(paths[1])
    return paths


def test_images(seeded_vision, device, photos):
    folder = seeded_vision("qwen2_5_vl")
    expected = taut.Model(folder, device, context=99).generate([user(*photos, "hi")], max_tokens=9)
    options = ["--device", device, "--context", 99, "--max-tokens", 9]
    status, out, errors = run(folder, "hi", "--image", photos[0], "--image", photos[1], *options)
    assert (status, out) == (0, expected.text + "\n")
    assert f"image 84 x 56; image 56 x 140; prompt {expected.timings.prompt_tokens} tokens" in errors


def test_drafts_prefixes_and_a_vocabulary(reciter, tmp_path):
    (tmp_path / "ids.json").write_text(str([*"héy".encode(), EOS]))
    options = ["--draft", "lookup", "--draft-tokens", 1, "--prefix", "be brief", "--vocabulary", tmp_path / "ids.json"]
    status, out, errors = run(reciter, "héy", "--system", "be brief", "--max-tokens", 4, *options)
    assert (status, out) == (0, "héy\n")
    assert re.search(r"\(18 cached\).* 1 of 1 drafted", errors)


def test_generation_imports_neither_torch_nor_transformers(reciter):
    program = "import sys, taut; taut.Model(sys.argv[1]).generate('a', max_tokens=1); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, reciter], text=True).split()
    assert "taut._native" in modules
    assert not {"torch", "transformers"} & set(modules)
