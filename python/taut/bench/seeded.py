"""Writes bfloat16 checkpoints of a given shape with seeded weights, as fast as the disk takes them."""

import itertools
import json
import math
import string
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from taut._native import Error
from taut.bench.layers import describe_layer
from taut.bench.shapes import Shape
from taut.files import read_json
from taut.hub import INDEX

# Drawing billions of numbers takes minutes, so tensors are runs cut from one block, each at a random offset.
RUN = 1 << 20
END = "<|end|>"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant:"


def seeded_checkpoint(shape: Shape, folder: Path) -> Path:
    """Writes the checkpoint into `folder`, unless an earlier call did."""
    config = {**shape.to_config(), "rope_theta": 1e6, "max_position_embeddings": 131072, "dtype": "bfloat16"}
    if folder.exists():
        if read_json(folder / "config.json") != config:
            raise Error(f"{folder} holds something other than this seeded checkpoint; move it or use another folder")
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted run must leave nothing that looks complete.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir()
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        _write_files(shape, draft)
        return draft.rename(folder)


def _write_files(shape: Shape, folder: Path) -> None:
    config = shape.to_config()
    shards: list[dict[str, tuple[int, ...]]] = [
        shape.list_global_tensors(),
        *(
            {f"model.layers.{layer}.{name}": size for name, size in describe_layer(config, layer).tensors.items()}
            for layer in range(shape.num_hidden_layers)
        ),
    ]
    if not shape.tie_word_embeddings:
        shards.insert(0, {"lm_head.weight": (shape.vocab_size, shape.hidden_size)})
    files = [f"model-{number}.safetensors" for number in range(len(shards))]
    noise = 0.02 * np.random.default_rng(0).standard_normal(2 * RUN, np.float32)
    around_zero, around_one = _as_bfloat16(noise), _as_bfloat16(1 + noise)

    def write_shard(number: int) -> None:
        offsets = np.random.default_rng(number)
        with open(folder / files[number], "wb") as file:
            file.write(_header(shards[number]))
            for name, size in shards[number].items():
                block = around_one if "norm" in name or name.endswith("layer_scalar") else around_zero
                for left in range(math.prod(size), 0, -RUN):
                    file.write(block[offsets.integers(RUN) :][: min(left, RUN)].data)

    with ThreadPoolExecutor() as pool:
        written = pool.map(write_shard, range(len(shards)))
        _write_tokenizer(folder, shape.vocab_size)
        list(written)
    weight_map = {name: file for file, tensors in zip(files, shards, strict=True) for name in tensors}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _as_bfloat16(values: NDArray[np.floating]) -> NDArray[np.uint16]:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _header(tensors: dict[str, tuple[int, ...]]) -> bytes:
    spans = itertools.pairwise([0, *itertools.accumulate(2 * math.prod(size) for size in tensors.values())])
    entries = {
        name: {"dtype": "BF16", "shape": size, "data_offsets": span}
        for (name, size), span in zip(tensors.items(), spans, strict=True)
    }
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_tokenizer(folder: Path, size: int) -> None:
    """A BPE with a merge for nearly every id, which costs as much to load as a real one."""
    words = ("".join(word) for length in (2, 3, 4) for word in itertools.product(string.ascii_lowercase, repeat=length))
    merged = list(itertools.islice(words, size - 257))
    vocab = {token: index for index, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *merged])}
    tokenizer = Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": END}))
