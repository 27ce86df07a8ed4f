"""Interpreter exit and fork while the engine is in use."""

import subprocess
import sys

import pytest

from checkpoints import copy_of
from scripted import write_byte_tokenizer

PRELUDE = """
import os, sys, threading, time, warnings
import taut

warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of a fork in a process with threads.
directory, device = sys.argv[1:]
model = taut.Model(directory, device, "float32", context=200_000, threads=2)
"""

DAEMON_PROGRAM = """
started = threading.Event()

def spin(*arguments):
    for _ in range(20_000):
        pass

def block(*arguments):
    time.sleep(1000)

def fail(last):
    raise ValueError

def run_forever():
    started.set()
    while True:
        try:
            {statement}
        except ValueError:
            pass

class SlowFinalizer:
    '''Releases the GIL during finalization, so that every daemon thread tries to take it.'''
    def __del__(self, sleep=time.sleep):
        sleep(0.05)

sys.modules["slow_finalizer"] = SlowFinalizer()
for _ in range(3):
    threading.Thread(target=run_forever, daemon=True).start()
started.wait()
time.sleep(0.1)
"""

DAEMON_STATEMENTS = {
    "long generate": "model.generate([1], ignore_eos=True)",
    "short generate": "model.generate([1], max_tokens=2)",
    "prefill": "model.generate([1] * 150_000)",
    "running mask": "model.generate([1], ignore_eos=True, token_mask=spin)",
    "blocked mask": "model.generate([1], token_mask=block)",
    "failing mask": "model.generate([1], token_mask=fail)",
    "stream": "list(model.stream([1], ignore_eos=True))",
    "dropped stream": "next(model.stream([1], ignore_eos=True, token_mask=spin), None)",
    "stream with running mask": "list(model.stream([1], ignore_eos=True, token_mask=spin))",
    "stream with blocked mask": "list(model.stream([1], token_mask=block))",
    "stream with failing mask": "list(model.stream([1], token_mask=fail))",
    "batch": "model.generate_batch([[1], [2]], ignore_eos=True)",
    "batch with callbacks": "model.generate_batch(['a', 'b'], ignore_eos=True, stop='never', token_mask=[spin, None])",
    "short logits": "model.logits([1, 2])",
    "long logits": "model.logits([1] * 100_000)",
    "load": "taut.Model(directory, device, context=64)",
    "load with progress": "taut.Model(directory, device, context=64, progress=spin)",
    "blocked load": "taut.Model(directory, device, context=64, progress=block)",
    "path conversion": "taut._native.checkpoint_folders(model.folder)",
}

FORK_PRELUDE = """
import signal

def run_in_child(function):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        function()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0

def assert_raises_error(function):
    try:
        function()
    except taut.Error:
        return
    raise AssertionError(f"{function} did not raise taut.Error")

def generate_tokens(model):
    return model.generate([1, 2, 3], max_tokens=8, ignore_eos=True).tokens

expected = generate_tokens(model)
"""


@pytest.fixture(scope="module")
def checkpoint_directory(seeded, tmp_path_factory):
    directory = copy_of(seeded("llama"), tmp_path_factory.mktemp("lifecycle"))
    write_byte_tokenizer(directory)
    return directory


def assert_clean_exit(program, checkpoint_directory, device):
    """Returns the standard output."""
    command = [sys.executable, "-c", PRELUDE + program, checkpoint_directory, device]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


@pytest.mark.parametrize("name", DAEMON_STATEMENTS)
def test_exit_while_daemon_threads_use_the_engine(checkpoint_directory, device, name):
    assert_clean_exit(DAEMON_PROGRAM.format(statement=DAEMON_STATEMENTS[name]), checkpoint_directory, device)


def test_exit_with_unread_streams(checkpoint_directory, device):
    program = """
def read_stream():
    with model.stream([1], ignore_eos=True, token_mask=lambda last: print(last)) as stream:
        yield from stream

suspended_generator = read_stream()
next(suspended_generator)
unread = model.stream([2], ignore_eos=True)
"""
    assert_clean_exit(program, checkpoint_directory, device)


def test_the_main_thread_can_generate_during_exit(checkpoint_directory, device):
    program = """
import atexit

def print_token_count(model=model, write=os.write):
    write(1, b"%d " % len(model.generate([1], max_tokens=3, ignore_eos=True, token_mask=lambda last: None).tokens))

class Finalizer:
    def __del__(self, call=print_token_count):
        call()

finalizer = Finalizer()
atexit.register(lambda: print_token_count(taut.Model(directory, device, context=64)))
"""
    assert assert_clean_exit(program, checkpoint_directory, device) == "3 3 "


def test_an_idle_model_works_after_fork(checkpoint_directory):
    program = """
def check_model():
    assert generate_tokens(model) == expected
    list(stream := model.stream([1, 2, 3], max_tokens=8, ignore_eos=True))
    assert stream.result.tokens == expected
    assert model.generate_batch([[1, 2, 3], [4]], max_tokens=8, ignore_eos=True)[0].tokens == expected

run_in_child(check_model)
check_model()
"""
    assert_clean_exit(FORK_PRELUDE + program, checkpoint_directory, "cpu")


@pytest.mark.parametrize("token_mask", ["None", "lambda last: None"])
def test_fork_while_a_stream_runs(checkpoint_directory, token_mask):
    program = f"""
stream = model.stream([1], ignore_eos=True, token_mask={token_mask})
next(stream)

def use_inherited_objects():
    for method in (stream.__next__, stream.take, stream.cancel, stream.close):
        assert_raises_error(method)
    assert_raises_error(lambda: generate_tokens(model))
    assert generate_tokens(taut.Model(directory, device, "float32", context=64)) == expected

def drop_inherited_objects():
    global stream, model
    del stream, model

for function in (use_inherited_objects, drop_inherited_objects, lambda: None):
    run_in_child(function)
next(stream)
stream.close()
assert stream.result.finish_reason == "cancelled"
assert generate_tokens(model) == expected
"""
    assert_clean_exit(FORK_PRELUDE + program, checkpoint_directory, "cpu")


def test_fork_while_another_thread_generates(checkpoint_directory):
    program = """
started = threading.Event()
options = {"ignore_eos": True, "token_mask": lambda last: started.set()}
threading.Thread(target=model.generate, args=([1],), kwargs=options, daemon=True).start()
started.wait()
run_in_child(lambda: assert_raises_error(lambda: generate_tokens(model)))
"""
    assert_clean_exit(FORK_PRELUDE + program, checkpoint_directory, "cpu")
