"""The options that every command loads a model by."""

import argparse
import re
from pathlib import Path
from typing import Any

import taut
from taut.cli import terminal
from taut.files import expand_path, read_text

LOADING_OPTIONS: dict[str, dict[str, Any]] = {
    "device": {"default": "auto", "help": "auto, cpu, cuda or cuda:N"},
    "dtype": {"default": "auto", "help": "auto, bfloat16, float16 or float32"},
    "quantize": {"choices": ["int8", "int4"], "help": "quantise the weights while loading them"},
    "kv_cache": {"choices": ["int8"], "help": "quantise the KV cache"},
    "context": {"type": int, "metavar": "N", "help": "most tokens in a prompt and its answer together"},
    "max_sequences": {"type": int, "metavar": "N", "help": "most requests that run at once"},
    "cache_tokens": {"type": int, "metavar": "N", "help": "tokens in the KV cache that all requests share"},
    "max_pixels": {"type": int, "metavar": "N", "help": "scale larger images down to this many pixels"},
    "threads": {"type": int, "metavar": "N", "help": "CPU threads"},
    "prefill_source": {"metavar": "MODEL", "help": "a copy of the model for prompts, at its own precision"},
    "draft": {"metavar": "MODEL", "help": "speculate: 'lookup', or a smaller model with the same tokenizer"},
}


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("loading")
    for name, settings in LOADING_OPTIONS.items():
        group.add_argument("--" + name.replace("_", "-"), **settings)
    group.add_argument(
        "--vocabulary", type=expand_path, metavar="FILE", help="a list of the only ids that may be generated"
    )
    group.add_argument(
        "--prefix", action="append", metavar="TEXT", help="a system message to compute once, at start; repeatable"
    )


def load_model(arguments: argparse.Namespace, **overrides: Any) -> taut.Model:
    """Loads `arguments.model`. The overrides are further arguments of taut.Model."""
    options = {"source": arguments.model} | {name: getattr(arguments, name) for name in LOADING_OPTIONS}
    if arguments.vocabulary:
        options["vocabulary"] = _read_ids(arguments.vocabulary)
    if arguments.prefix:
        options["prefixes"] = [[{"role": "system", "content": text}] for text in arguments.prefix]
    with terminal.load_progress() as progress:
        return taut.Model(**options | overrides, progress=progress)


def _read_ids(path: Path) -> list[int]:
    """A JSON list, or ids between commas, spaces or lines."""
    words = re.findall(r"[^\s,\[\]]+", read_text(path))
    try:
        return list(map(int, words))
    except ValueError as error:
        raise taut.Error(f"{path} must hold only token ids: {error}") from error
