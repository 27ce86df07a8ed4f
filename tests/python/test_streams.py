"""Reading a stream without blocking, and cancelling it from elsewhere."""

import asyncio
import os
import threading

import pytest
import torch

import taut
from checkpoints import edit_tensors
from scripted import EOS, write_reciter

TEXT = "abé?XYZ"


@pytest.fixture(scope="module")
def model(seeded, device):
    """Runs one request at a time, so that an endless one keeps the others waiting."""
    return taut.Model(seeded("llama"), device, "float32", context=1_000_000, max_sequences=1)


def test_take_returns_what_is_ready_without_waiting(model):
    turns = threading.Semaphore(3)
    waiting = threading.Event()

    def gate(last):
        if not turns.acquire(blocking=False):
            waiting.set()
            turns.acquire()

    expected = model.generate([1], max_tokens=5).tokens
    stream = model.stream([1], max_tokens=5, token_mask=gate)
    waiting.wait()
    first, second, done = stream.take(), stream.take(), stream.done
    turns.release(2)
    assert (first.tokens, second.tokens, done) == (expected[:3], [], False)
    assert [token for piece in stream for token in piece.tokens] == expected[3:]
    assert (stream.done, stream.take().tokens, stream.result.tokens) == (True, [], expected)


def test_cancel_from_another_thread_ends_only_that_request(model):
    running = model.stream([1])
    next(running)
    queued, kept = model.stream([2]), model.stream([3], max_tokens=4)
    for stream in (queued, running):
        threading.Timer(0.02, stream.cancel).start()
        list(stream)
        assert stream.result.finish_reason == "cancelled"
        stream.cancel()
    assert len(list(kept)) == 4


@pytest.mark.parametrize(("stop", "expected"), [(None, TEXT), ("?X", "abé"), ("Z!", TEXT)])
def test_async_pieces_join_to_the_text(tmp_path, device, stop, expected):
    model = taut.Model(write_reciter(tmp_path, [1, *TEXT.encode(), EOS]), device)

    async def read():
        with model.stream([1], stop=stop) as stream:
            return "".join([piece async for piece in stream]), stream.result.text, stream.result.finish_reason

    assert asyncio.run(read()) == (expected, expected, "stop")


def test_async_readers_leave_the_loop_free_and_no_descriptor_open(model):
    async def read(prompt, **options):
        with model.stream(prompt, **options) as stream:
            return [token async for piece in stream for token in piece.tokens]

    async def main():
        opened = len(os.listdir("/proc/self/fd"))
        with model.stream([1]) as blocker:
            next(blocker)
            readers = [asyncio.create_task(read([index], max_tokens=20)) for index in range(4)]
            await asyncio.sleep(0.02)
            assert not any(reader.done() for reader in readers)
            readers.pop().cancel()
        answers = await asyncio.gather(*readers)
        assert len(os.listdir("/proc/self/fd")) <= opened + 1  # The cancelled task's traceback may hold its own.
        return answers

    assert asyncio.run(main()) == [model.generate([index], max_tokens=20).tokens for index in range(3)]


@pytest.mark.parametrize("suspension", ["next token", "loop body", "caught"])
def test_cancelling_the_reading_task_ends_the_request(model, suspension):
    """The request would take many minutes, and the stream stays referenced."""

    async def read_stream(stream, started):
        try:
            async for _ in stream:
                started.set()
                await asyncio.sleep(1000 if suspension == "loop body" else 0)
        except asyncio.CancelledError:
            if suspension != "caught":
                raise

    async def main():
        released, started = threading.Event(), asyncio.Event()
        stream = model.stream([1], token_mask=lambda last: None if last is None or released.wait(60) else b"")
        task = asyncio.create_task(read_stream(stream, started))
        await started.wait()
        await asyncio.sleep(0.01)  # The task now waits in its body, or for the second token.
        task.cancel()
        await asyncio.wait([task])
        released.set()
        with model.stream([2], max_tokens=3) as next_request:
            await asyncio.wait_for(anext(next_request), 60)
        list(stream)
        return stream.result.finish_reason

    assert asyncio.run(main()) == "cancelled"


def test_cancelling_an_earlier_reader_leaves_the_stream_running(model):
    async def read_first_piece(stream, done):
        await anext(stream)
        done.set()
        await asyncio.sleep(1000)

    async def main():
        tokens_allowed, done = threading.Semaphore(1), asyncio.Event()
        stream = model.stream([1], max_tokens=5, token_mask=lambda last: None if tokens_allowed.acquire() else b"")
        task = asyncio.create_task(read_first_piece(stream, done))
        await done.wait()
        tokens_allowed.release()
        await anext(stream)
        task.cancel()
        await asyncio.wait([task])
        tokens_allowed.release(3)
        list(stream)
        return stream.result.finish_reason

    assert asyncio.run(main()) == "length"


def generate_with_stop(model, call, token_mask):
    if call == "generate_batch":
        return model.generate_batch([[1]], stop="?X", token_mask=[token_mask])[0]
    if call == "generate":
        return model.generate([1], stop="?X", token_mask=token_mask)
    with model.stream([1], stop="?X", token_mask=token_mask) as stream:
        assert "".join(stream) == "abé"
    return stream.result


@pytest.mark.parametrize("call", ["generate", "stream", "generate_batch"])
def test_a_mask_is_not_called_after_the_stop_string(tmp_path, device, call):
    model = taut.Model(write_reciter(tmp_path, [1, *TEXT.encode(), EOS]), device)
    calls = []

    def fail_after_stop(last):
        calls.append(last)
        return 1 / 0 if last == ord("X") else None

    for _ in range(100):
        result = generate_with_stop(model, call, fail_after_stop)
        assert (result.text, result.finish_reason, result.timings.new_tokens) == ("abé", "stop", 6)
        assert result.timings.prefill_seconds > 0
    assert calls == [None, *"abé?".encode()] * 100


@pytest.mark.parametrize("call", ["generate", "stream", "generate_batch"])
def test_non_finite_logits_after_the_stop_string_keep_the_answer(tmp_path, device, call):
    directory = write_reciter(tmp_path, [1, *TEXT.encode(), EOS])
    edit_tensors(directory, lambda tensors: tensors["model.embed_tokens.weight"][ord("X")].fill_(torch.nan))
    model = taut.Model(directory, device)
    for _ in range(100):
        result = generate_with_stop(model, call, None)
        assert (result.text, result.finish_reason, result.timings.new_tokens) == ("abé", "stop", 6)
