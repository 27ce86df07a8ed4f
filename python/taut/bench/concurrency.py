"""Times Taut with several clients that send their requests at once."""

import itertools
import random
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import taut
from taut.bench.jobs import Figures, Job
from taut.bench.timing import GREEDY, SAMPLED, MemoryMeter, create_cache_salt, load_model, timed

BLOCK_TOKENS = 128
"""The KV cache is allocated in blocks of this size."""


def compute_cache_tokens(sequence_lengths: Sequence[int]) -> int:
    """A cache size that holds all the sequences without eviction: each may round up to a block, and copy another."""
    return sum(length + 2 * BLOCK_TOKENS for length in sequence_lengths)


def measure_batches(job: Job) -> tuple[str, list[Figures]]:
    memory = MemoryMeter(job.device)
    lengths = [max(job.prompts) + max(job.new_tokens)] * max(job.concurrency)
    model = load_model(job, compute_cache_tokens(lengths), max_sequences=len(lengths))
    generator = random.Random(0)

    def measure_medians_ms(length: int, count: int, clients: int, sampling: Mapping[str, Any]) -> tuple[float, float]:
        """Of the whole batch, and of a decode step. The first run is a warm-up."""
        runs = [
            _time_batch(model, _create_prompts(generator, model.vocab_size, clients, length), count, sampling)
            for _ in range(1 + job.runs)
        ]
        totals, steps = zip(*runs[1:], strict=True)
        return statistics.median(totals), statistics.median(steps)

    figures = []
    for length, count, clients in itertools.product(job.prompts, job.new_tokens, job.concurrency):
        total_ms, step_ms = measure_medians_ms(length, count, clients, GREEDY)
        figures.append(
            Figures(
                prompt_tokens=length,
                new_tokens=count,
                concurrency=clients,
                decode_ms=step_ms,
                total_ms=total_ms,
                output_tokens_per_s=1e3 * clients * count / total_ms,
                decode_tokens_per_s=1e3 * clients / step_ms,
                sampled_decode_ms=measure_medians_ms(length, count, clients, SAMPLED)[1] if job.sampled else None,
                weights_mb=model.weight_bytes / 1e6,
                host_peak_mb=memory.get_host_mb(),
                device_peak_mb=memory.get_device_mb(),
            )
        )
    return f"{taut.__version__} ({model.kernels})", figures


def _create_prompts(generator: random.Random, vocab_size: int, prompt_count: int, length: int) -> list[list[int]]:
    """Random prompts with distinct first tokens, so that they share no prefix."""
    first_tokens = generator.sample(range(vocab_size), prompt_count)
    return [[token, *generator.choices(range(vocab_size), k=length - 1)] for token in first_tokens]


def _time_batch(
    model: taut.Model, prompts: list[list[int]], count: int, sampling: Mapping[str, Any]
) -> tuple[float, float]:
    """Milliseconds for the whole batch from a cold cache, and for one decode step of all its requests."""
    options = {"max_tokens": count, "ignore_eos": True, "cache_salt": create_cache_salt(), **sampling}
    results, total_ms = timed(lambda: model.generate_batch(prompts, **options))
    for result in results:
        if (result.timings.cached_tokens, result.timings.new_tokens) != (0, count):
            raise taut.Error(f"a timed request was not run in full: {result.timings}")

    # Prefill chunks run between decode steps, so decode is timed in a second batch, whose prompts are cached.
    results, cached_total_ms = timed(lambda: model.generate_batch(prompts, **options))
    timings = [result.timings for result in results]
    if any(timing.prompt_tokens - timing.cached_tokens > BLOCK_TOKENS for timing in timings):
        raise taut.Error(f"the KV cache of {model.cache_tokens} tokens did not keep the {len(prompts)} prompts")
    decode_ms = cached_total_ms - 1e3 * min(timing.prefill_seconds for timing in timings)
    return total_ms, decode_ms / (count - 1)
