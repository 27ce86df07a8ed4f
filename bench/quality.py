"""What quantisation costs a real model, beside llama.cpp: KL divergence from float32, and perplexity.

The text is cut into windows, and the second half of each is scored, as llama-perplexity does. That program is given
the same tokens and the same float32 reference, and Taut's figures follow its definitions.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import taut
from taut.bench import llama_cpp
from taut.hub import find_checkpoint

WINDOW = 512
SCORED = slice(WINDOW // 2, WINDOW - 1)
FLOOR = -16  # Less likely tokens are left out of the divergence.
FORMS = [(None, None), ("int8", None), ("int4", None), (None, "int8")]  # Weights and cache.

Floats = NDArray[np.float32]
Windows = NDArray[np.int32]


class Score(NamedTuple):
    divergence: float
    perplexity: float
    weight_bytes: int


def cut_windows(folder: Path, text: str, count: int) -> Windows:
    """Spread evenly over the text. Each starts with what the tokenizer puts before any text."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    start, tokens = tokenizer.encode("").ids, tokenizer.encode(text, add_special_tokens=False).ids
    if len(tokens) < count * WINDOW:
        raise SystemExit(f"the text has {len(tokens)} tokens, and {count} windows need {count * WINDOW}")
    firsts = np.linspace(0, len(tokens) - WINDOW, count, dtype=int)
    return np.array([(start + tokens[first : first + WINDOW])[:WINDOW] for first in firsts], np.int32)


def log_probabilities(model: taut.Model, window: Windows) -> Floats:
    logits = model.logits(window.tolist())[SCORED]
    logits -= logits.max(axis=1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))


def score_taut(model: taut.Model, windows: Windows, reference: list[Floats]) -> Score:
    divergences, surprises = [], []
    for window, expected in zip(windows, reference, strict=True):
        actual = log_probabilities(model, window)
        divergences.append((np.exp(expected) * (expected - actual)).sum(axis=1, where=expected > FLOOR))
        surprises.append(-np.take_along_axis(actual, window[1:, None][SCORED], axis=1))
    return Score(float(np.mean(divergences)), float(np.exp(np.mean(surprises))), model.weight_bytes)


def write_reference(path: Path, windows: Windows, reference: list[Floats]) -> None:
    """In the format of llama-perplexity's --kl-divergence-base: 16-bit steps up from a least log-probability."""
    vocabulary = reference[0].shape[1]
    with path.open("wb") as file:
        file.write(b"_logits_" + np.array([WINDOW, vocabulary, len(windows)], np.int32).tobytes() + windows.tobytes())
        for rows in reference:
            least = rows.max(axis=1, keepdims=True) + FLOOR
            step = np.full_like(least, -FLOOR / 0xFFFF)
            steps = np.pad(np.rint((rows - least) / step).clip(0).astype(np.uint16), [(0, 0), (0, vocabulary % 2)])
            file.write(np.hstack([np.hstack([step, least]).view(np.uint16), steps]).tobytes())


def score_llama_cpp(model: Path, reference: Path, int8_cache: bool) -> Score:
    from gguf import GGUFReader

    cache = ["-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0"] if int8_cache else []
    command = ["llama-perplexity", "-m", model, "-c", WINDOW, "--kl-divergence", "--kl-divergence-base", reference]
    output = subprocess.check_output([*map(str, command), *cache], stderr=subprocess.STDOUT, errors="replace")
    divergence, perplexity = (re.findall(rf"Mean +{name} *: *(\S+)", output)[0] for name in ("KLD", r"PPL\(Q\)"))
    size = sum(int(tensor.n_bytes) for tensor in GGUFReader(model).tensors if len(tensor.shape) == 2)
    return Score(float(divergence), float(perplexity), size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", help="Taut's")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference, from pydoc)")
    parser.add_argument("--windows", type=int, default=16)
    options = parser.parse_args()

    folder = find_checkpoint(options.model)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(dict.fromkeys(topics.values()))
    windows = cut_windows(folder, text, options.windows)
    exact = taut.Model(folder, options.device, "float32", context=WINDOW)
    reference = [log_probabilities(exact, window) for window in windows]
    weights = exact.weight_bytes / 4

    def report(engine: str, form: str, cache: str, score: Score) -> None:
        figures = f"{8 * score.weight_bytes / weights:.2f} | {score.divergence:.5f} | {score.perplexity:.3f}"
        print(f"| {engine} | {form} | {cache} | {figures} |", flush=True)

    print("| Engine | Weights | Cache | Bits a weight | KL divergence | Perplexity |\n|---|---|---|---|---|---|")
    report("Taut", "float32", "float32", score_taut(exact, windows, reference))
    del exact
    missing = llama_cpp.missing("cpu")
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch)
        write_reference(store / "reference", windows, reference)
        for quantize, cache in FORMS:
            model = taut.Model(folder, options.device, quantize=quantize, kv_cache=cache, context=WINDOW)
            report("Taut", quantize or model.dtype, cache or model.dtype, score_taut(model, windows, reference))
            if not missing:
                kind = llama_cpp.TYPES[quantize or model.dtype]
                score = score_llama_cpp(llama_cpp.gguf_file(folder, store, kind), store / "reference", bool(cache))
                report("llama.cpp", kind, "Q8_0" if cache else "F16", score)
    if missing:
        print(f"llama.cpp is left out: {missing}")


if __name__ == "__main__":
    main()
