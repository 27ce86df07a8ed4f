"""Measures the latencies of continuous batching and of the shared prefix cache, on synthetic weights.

1. The first token of a later turn, with several conversations in turn and with a lone one.
2. How many decode steps a short request waits, beyond its own prefill, when it arrives during a long answer.
3. The longest gap between two tokens of the running streams while a long prompt is prefilled.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import taut
from taut.bench.concurrency import compute_cache_tokens
from taut.bench.seeded import seeded_checkpoint
from taut.bench.shapes import SHAPES
from taut.bench.timing import GREEDY, create_cache_salt
from taut.cli.loading import add_loading_arguments, load_model
from taut.cli.values import whole_number

SHORT_PROMPT_TOKENS = 32
TURN_ANSWER_TOKENS = 4
WARM_UP_TOKENS = 16
STEP_SAMPLE_TOKENS = 32
STREAM_CACHE_TOKENS = 4096
generator = random.Random(0)


def create_prompt(model: taut.Model, length: int) -> list[int]:
    return generator.choices(range(model.vocab_size), k=length)


def time_first_token(model: taut.Model, prompt: list[int]) -> tuple[float, float]:
    """The times at which a request with a cold prefix cache was sent and answered."""
    salt, start = create_cache_salt(), time.perf_counter()
    model.generate(prompt, max_tokens=1, cache_salt=salt, **GREEDY)
    return start, time.perf_counter()


def measure_step_seconds(model: taut.Model, request_count: int) -> float:
    """The time of a decode step, by the engine's clock. The first batch is a warm-up."""
    for _ in range(2):
        prompts = [create_prompt(model, SHORT_PROMPT_TOKENS) for _ in range(request_count)]
        results = model.generate_batch(prompts, max_tokens=STEP_SAMPLE_TOKENS, ignore_eos=True, **GREEDY)
    return statistics.median(1 / result.timings.tokens_per_second for result in results)


def measure_later_turn_ms(model: taut.Model, conversation_count: int, history_tokens: int, runs: int) -> float:
    """The median time to the first token. The first two turns fill the cache and warm up."""
    conversations = [(create_cache_salt(), create_prompt(model, history_tokens)) for _ in range(conversation_count)]
    samples = []
    for turn, (salt, history) in itertools.product(range(2 + runs), conversations):
        prompt = history + create_prompt(model, SHORT_PROMPT_TOKENS)
        start = time.perf_counter()
        result = model.generate(prompt, max_tokens=TURN_ANSWER_TOKENS, ignore_eos=True, cache_salt=salt, **GREEDY)
        if turn >= 2:
            samples.append(time.perf_counter() - start - result.timings.decode_seconds)
        history[:] = prompt + result.tokens
    return 1e3 * statistics.median(samples)


class TimedStream:
    """A long answer, with the arrival time of each token."""

    def __init__(self, model: taut.Model) -> None:
        prompt = create_prompt(model, SHORT_PROMPT_TOKENS)
        # A mask would stop the engine from queueing steps, so tokens are timed by a reader.
        self.stream = model.stream(prompt, ignore_eos=True, cache_salt=create_cache_salt(), **GREEDY)
        self.times: list[float] = []
        self._changed = threading.Condition()
        self._has_ended = False

    def read_tokens(self) -> None:
        try:
            for piece in self.stream:
                with self._changed:
                    self.times += [time.perf_counter()] * len(piece.tokens)
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def wait_for_tokens(self, token_count: int) -> None:
        with self._changed:
            expected = len(self.times) + token_count
            self._changed.wait_for(lambda: self._has_ended or len(self.times) >= expected)
            if self._has_ended:
                raise SystemExit("a running stream ended during the measurement; raise --context")


@contextlib.contextmanager
def run_streams(model: taut.Model, stream_count: int) -> Iterator[list[TimedStream]]:
    """Yields the streams once all of them decode."""
    with ThreadPoolExecutor(stream_count) as pool, contextlib.ExitStack() as cleanup:
        streams = [TimedStream(model) for _ in range(stream_count)]
        for timed_stream in streams:
            cleanup.callback(pool.submit(timed_stream.read_tokens).result)
            cleanup.callback(timed_stream.stream.cancel)
        for timed_stream in streams:
            timed_stream.wait_for_tokens(WARM_UP_TOKENS)
        yield streams


def measure_start_delay(model: taut.Model, runs: int) -> tuple[float, float, float]:
    """Milliseconds to a short request's first token on an idle and on a busy model, and of a decode step."""

    def time_short_request() -> float:
        start, end = time_first_token(model, create_prompt(model, SHORT_PROMPT_TOKENS))
        return end - start

    idle = [time_short_request() for _ in range(1 + runs)]
    busy = []
    step_seconds = measure_step_seconds(model, 1)
    with run_streams(model, 1) as streams:
        for _ in range(1 + runs):
            streams[0].wait_for_tokens(4)
            time.sleep(generator.random() * step_seconds)  # Requests arrive at any phase of a step.
            busy.append(time_short_request())
    return 1e3 * statistics.median(idle[1:]), 1e3 * statistics.median(busy[1:]), 1e3 * step_seconds


def measure_stall(model: taut.Model, stream_count: int, prompt_tokens: int) -> tuple[float, float, float]:
    """Milliseconds of the longest gap in any stream, of a decode step, and to the long prompt's first token."""
    step_seconds = measure_step_seconds(model, stream_count)
    with run_streams(model, stream_count) as streams:
        start, end = time_first_token(model, create_prompt(model, prompt_tokens))
        for timed_stream in streams:
            timed_stream.wait_for_tokens(1)
    gaps = [
        later - earlier
        for timed_stream in streams
        for earlier, later in itertools.pairwise(timed_stream.times)
        if later >= start and earlier <= end
    ]
    return 1e3 * max(gaps), 1e3 * step_seconds, 1e3 * (end - start)


def print_row(name: str, value: str, detail: str) -> None:
    print(f"{name:52}{value:>12}  {detail}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=SHAPES)
    for option, default, explanation in (
        ("--conversations", 4, "conversations that take turns"),
        ("--history", 4096, "tokens in each conversation"),
        ("--long-prompt", 16384, "tokens in the prompt that arrives while streams run"),
        ("--streams", 4, "streams that run meanwhile"),
        ("--runs", 5, "timed repetitions"),
    ):
        parser.add_argument(option, type=whole_number(1), default=default, help=f"{explanation} (default: {default})")
    parser.add_argument("--checkpoints", type=Path, help="keeps and reuses the synthetic checkpoint here")
    add_loading_arguments(parser)
    arguments = parser.parse_args()

    conversation_tokens = arguments.history + (2 + arguments.runs) * (SHORT_PROMPT_TOKENS + TURN_ANSWER_TOKENS)
    arguments.context = arguments.context or max(conversation_tokens, arguments.long_prompt + 1, STREAM_CACHE_TOKENS)
    arguments.cache_tokens = arguments.cache_tokens or max(
        compute_cache_tokens([conversation_tokens] * arguments.conversations),
        compute_cache_tokens([arguments.context, *[STREAM_CACHE_TOKENS] * arguments.streams]),
    )
    if arguments.max_sequences is None:
        arguments.max_sequences = arguments.streams + 1
    elif arguments.max_sequences <= arguments.streams:
        parser.error(f"--max-sequences must exceed --streams ({arguments.streams}), got {arguments.max_sequences}")
    with tempfile.TemporaryDirectory() as scratch:
        directory = seeded_checkpoint(SHAPES[arguments.model], Path(arguments.checkpoints or scratch, arguments.model))
        # Without a tokenizer, a stream yields every token at once, even the first bytes of a character.
        weights_directory = Path(scratch, "weights")
        weights_directory.mkdir()
        for file in directory.iterdir():
            if not file.name.startswith("tokenizer"):
                (weights_directory / file.name).symlink_to(file.resolve())
        model = load_model(arguments, source=weights_directory)
    print(model, model.kernels)

    lone_ms, shared_ms = (
        measure_later_turn_ms(model, count, arguments.history, arguments.runs) for count in (1, arguments.conversations)
    )
    print_row(
        f"Later turn, {arguments.conversations} conversations of {arguments.history} tokens",
        f"{shared_ms / lone_ms:.2f} times",
        f"first token in {shared_ms:.2f} ms; {lone_ms:.2f} ms for a lone conversation",
    )
    idle_ms, busy_ms, step_ms = measure_start_delay(model, arguments.runs)
    print_row(
        "Start delay of a short request during an answer",
        f"{(busy_ms - idle_ms) / step_ms:.2f} steps",
        f"first token in {busy_ms:.2f} ms; {idle_ms:.2f} ms when idle; a step takes {step_ms:.2f} ms",
    )
    stall_ms, step_ms, prefill_ms = measure_stall(model, arguments.streams, arguments.long_prompt)
    print_row(
        f"Longest stall of {arguments.streams} streams by a {arguments.long_prompt}-token prompt",
        f"{stall_ms:.2f} ms",
        f"a step takes {step_ms:.2f} ms; the prompt's first token takes {prefill_ms:.0f} ms",
    )


if __name__ == "__main__":
    main()
