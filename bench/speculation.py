"""Times decoding with and without drafts, in turns on one loaded model.

A real model answers tasks that edit a text and tasks that write prose. A seeded shape cannot write, so it shows what a
step of each size costs, and what it costs to draft when nothing repeats.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import taut
from taut.bench.seeded import seeded_checkpoint
from taut.bench.shapes import SHAPES
from taut.cli.loading import add_loading_arguments, load_model
from taut.model import Prompt

NOTICE = (
    "The harbour office will be closed on Monday while the heating is replaced. Boats that arrive that day should "
    "moor at the east pier and call the duty warden, who will bring the forms to the quay. Fuel is sold as usual "
    "between eight and four, but the card reader is in the office, so please bring cash. The showers stay open. "
    "Anyone who has booked the crane for Monday will be given the same hour on Wednesday, unless they tell us that "
    "this does not suit them. We are sorry for the trouble, and hope to have a warmer waiting room by the weekend."
)
CODE = '''def summarise(orders, tax_rate):
    """Returns the total for each customer, with tax."""
    result = {}
    for order in orders:
        if order.cancelled:
            continue
        price = order.quantity * order.unit_price
        result[order.customer] = result.get(order.customer, 0) + price
    for customer in result:
        result[customer] = round(result[customer] * (1 + tax_rate), 2)
    return result
'''
MISSPELT = NOTICE.replace("arrive", "arive").replace("usual", "usal").replace("trouble", "truble")
TASKS = {
    "edit: fix spelling": f"Correct the spelling mistakes in this text and change nothing else.\n\n{MISSPELT}",
    "edit: change a word": f"Repeat this text, but replace Monday with Friday.\n\n{NOTICE}",
    "edit: rename in code": f"Rename the variable result to totals in this function.\n\n```python\n{CODE}```",
    "prose: story": "Write a story about a lighthouse keeper who finds a letter.",
    "prose: explanation": "Explain why the seasons change.",
}


def race(
    model: taut.Model, prompt: Prompt, drafts: Sequence[int | None], arguments: argparse.Namespace, **options: Any
) -> list[list[taut.Result]]:
    """For each value of draft_tokens, its results from the fastest to the slowest."""

    def run(size: int | None) -> taut.Result:
        start = time.thread_time()
        result = model.generate(prompt, draft_tokens=size, **options)
        seconds = (time.thread_time() - start) * (1 - 1 / len(result.tokens))
        return (
            replace(result, timings=replace(result.timings, decode_seconds=seconds)) if arguments.cpu_time else result
        )

    model.generate(prompt, max_tokens=1)  # Every run then starts from the same cache.
    rounds = [list(map(run, drafts)) for _ in range(arguments.runs)]
    return [sorted(results, key=token_ms) for results in zip(*rounds, strict=True)]


def token_ms(result: taut.Result) -> float:
    return 1e3 / result.timings.tokens_per_second


def step_ms(result: taut.Result) -> float:
    timings = result.timings
    return 1e3 * timings.decode_seconds / (timings.new_tokens - 1 - timings.accepted_tokens)


def compare(name: str, model: taut.Model, prompt: Prompt, arguments: argparse.Namespace, **options: Any) -> None:
    plain, drafted = race(model, prompt, [0, None], arguments, **options)
    without, with_drafts = (statistics.median(map(token_ms, results)) for results in (plain, drafted))
    timings = drafted[0].timings
    print(
        f"{name:24} {timings.prompt_tokens:5} + {timings.new_tokens:3} tokens  {without:7.3f} -> {with_drafts:7.3f} ms"
        f"  {without / with_drafts:5.2f}x (fastest runs {token_ms(plain[0]) / token_ms(drafted[0]):.2f}x)"
        f"  accepted {timings.accepted_tokens:3} of {timings.drafted_tokens:3}"
        f"  {'same' if plain[0].tokens == drafted[0].tokens else 'other'} tokens",
        flush=True,
    )


def time_tasks(model: taut.Model, arguments: argparse.Namespace) -> None:
    manual = "".join(topics.values())[: arguments.history]
    history = [{"role": "system", "content": manual}] if manual else []
    for name, task in TASKS.items():
        if arguments.only in name:
            options = {"max_tokens": arguments.new, "temperature": arguments.temperature, "seed": 0}
            compare(name, model, [*history, {"role": "user", "content": task}], arguments, **options)


def time_steps(model: taut.Model, arguments: argparse.Namespace) -> None:
    prompt = np.random.default_rng(0).integers(model.vocab_size, size=arguments.prompt).tolist()
    shared = {"max_tokens": arguments.new, "ignore_eos": True, "seed": 0}
    samplers: dict[str, dict[str, float]] = {
        "greedy": {"temperature": 0},
        "top-k, top-p, penalty": {"temperature": 1, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
        # Seeded logits lie close together. This spreads them as far as a real model's are at 0.7.
        "the same, cold": {"temperature": 0.066, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    }
    sizes = [1, 2, 4, 8]
    for name, sampler in samplers.items():
        raced = race(model, prompt, [size - 1 for size in sizes], arguments, **shared, **sampler)
        costs = (
            f"{size}: {statistics.median(map(step_ms, results)):.3f}"
            for size, results in zip(sizes, raced, strict=True)
        )
        print(f"{name:24} ms a step, by its tokens  {'  '.join(costs)}")
        compare(name, model, prompt, arguments, **shared, **sampler)
    for name, options in {
        "plain": {},
        "logprobs=5": {"logprobs": 5},
        "token mask": {"token_mask": lambda _: None},
    }.items():
        (results,) = race(model, prompt, [0], arguments, **shared, **samplers["top-k, top-p, penalty"], **options)
        print(f"{name:24} {statistics.median(map(token_ms, results)):.3f} ms a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a hub name, a folder, or a seeded shape: {', '.join(SHAPES)}")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: one thread, by its CPU time")
    parser.add_argument("--new", type=int, default=128, help="most new tokens")
    parser.add_argument("--only", default="", help="the tasks whose names hold this")
    parser.add_argument("--temperature", type=float, default=0, help="for the tasks")
    parser.add_argument("--history", type=int, default=0, help="characters of Python's manual before each task")
    parser.add_argument("--prompt", type=int, default=1024, help="prompt tokens for a seeded shape")
    parser.add_argument("--checkpoints", type=Path, help="keeps seeded checkpoints in this folder")
    add_loading_arguments(parser)
    parser.set_defaults(draft="lookup", context=4096)
    arguments = parser.parse_args()
    if arguments.cpu_time:
        arguments.device, arguments.threads = "cpu", 1

    with tempfile.TemporaryDirectory() as scratch:

        def find(name: str) -> str | Path:
            return (
                seeded_checkpoint(SHAPES[name], Path(arguments.checkpoints or scratch, name))
                if name in SHAPES
                else name
            )

        model = load_model(arguments, source=find(arguments.model), draft=find(arguments.draft))
    print(model, model.kernels)
    (time_steps if arguments.model in SHAPES else time_tasks)(model, arguments)


if __name__ == "__main__":
    main()
