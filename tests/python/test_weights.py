"""Safetensors files, whole and damaged."""

import json
import math
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import taut
from checkpoints import (
    SHAPES,
    edit_json,
    edit_tensors,
    random_ids,
    read_safetensors,
    reference_logits,
    relative_error,
    seeded_model,
    write_safetensors,
)

IDS = random_ids(20, 64)
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def logits(folder, device="cpu"):
    return taut.Model(folder, device, "float32", context=32).logits(IDS)


@pytest.fixture
def sharded(tmp_path):
    seeded_model(SHAPES["llama"]).save_pretrained(tmp_path / "sharded", max_shard_size="60KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 3
    return tmp_path / "sharded"


def test_each_tensor_is_read_by_its_own_type(folder, device):
    def mix(tensors):
        for index, name in enumerate(tensors):
            tensors[name] = (tensors[name].float() * 1.01).to([torch.float16, torch.float32, torch.bfloat16][index % 3])

    edit_tensors(folder, mix)
    assert relative_error(logits(folder, device), reference_logits(folder, IDS)) < 1e-4


def test_shards_follow_the_index_alone(sharded, folder):
    shards = sorted(sharded.glob("*.safetensors"))
    everything = {name: torch.zeros_like(tensor) for shard in shards for name, tensor in load_file(shard).items()}
    save_file(everything, sharded / "consolidated.safetensors")
    (sharded / "stray.safetensors").write_bytes(b"junk")
    for shard in shards:
        save_file(everything | {name: tensor.clone() for name, tensor in load_file(shard).items()}, shard)
    np.testing.assert_array_equal(logits(sharded), logits(folder))


def test_single_file_beside_a_stale_index(sharded):
    seeded_model(SHAPES["llama"], seed=1).save_pretrained(sharded)
    assert (sharded / "model.safetensors.index.json").exists()
    assert relative_error(logits(sharded), reference_logits(sharded, IDS)) < 1e-4


def test_single_file_beside_complete_shards(sharded):
    expected = logits(sharded)
    tensors = {name: tensor for shard in sharded.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    save_file(tensors, sharded / "model.safetensors")
    np.testing.assert_array_equal(logits(sharded), expected)
    edit_tensors(sharded, lambda tensors: tensors[NORM][-1].add_(1))
    with pytest.raises(
        taut.Error, match=r'model\.safetensors" and the shards of .*index\.json" hold different weights'
    ):
        logits(sharded)


def test_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(taut.Error, match=shard.name):
        logits(sharded)


@pytest.mark.parametrize(("shard", "cause"), [("../x", "outside"), ("/x", "outside"), (None, "not in its shard")])
def test_inconsistent_index(sharded, shard, cause):
    path = sharded / "model.safetensors.index.json"
    weight_map = json.loads(path.read_text())["weight_map"]
    other = next(file for file in weight_map.values() if file != weight_map[NORM])
    edit_json(path, weight_map=weight_map | {NORM: shard or other})
    with pytest.raises(taut.Error, match=cause):
        logits(sharded)


def test_unaligned_tensors_past_four_gigabytes(folder):
    expected = logits(folder)
    path = folder / "model.safetensors"
    header, data = read_safetensors(path)
    hole = 2**32 + 1
    for entry in header.values():
        if "data_offsets" in entry:
            entry["data_offsets"] = [offset + hole for offset in entry["data_offsets"]]
    header["filler"] = {"dtype": "U8", "shape": [hole], "data_offsets": [0, hole]}
    write_safetensors(path, header, b"", padding=2)
    with path.open("r+b") as file:
        file.seek(hole, os.SEEK_END)
        file.write(data)
    np.testing.assert_array_equal(logits(folder), expected)


@pytest.mark.parametrize("length", [0, 7, 8, 100, -5000, -1])
def test_cut_off_file(folder, length):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(taut.Error, match=r"model\.safetensors.* truncated"):
        logits(folder)


def test_git_lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(taut.Error, match="Git LFS pointer"):
        logits(folder)


def test_no_safetensors(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(taut.Error, match=r"neither model\.safetensors"):
        logits(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"shape": [76]}, "does not fit"),
        ({"shape": [2**63 + 75, 1]}, "does not fit"),
        ({"shape": [-75]}, "not negative"),
        ({"dtype": "I16"}, "unsupported type I16"),
        ({"data_offsets": [150, 0]}, "begin, end"),
        ({"data_offsets": [0, 2**64 - 1]}, "truncated"),
        ({"data_offsets": [2, 152]}, "overlap"),
    ],
    ids=str,
)
def test_inconsistent_header(folder, changes, cause):
    header, data = read_safetensors(folder / "model.safetensors")
    header[NORM] |= changes
    write_safetensors(folder / "model.safetensors", header, data)
    with pytest.raises(taut.Error, match=cause):
        logits(folder)


def test_tied_with_two_differing_matrices_keeps_both(folder):
    expected = logits(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.warns(RuntimeWarning, match="keeping both"):
        np.testing.assert_array_equal(logits(folder), expected)


@pytest.mark.parametrize("dropped", [None, EMBEDDING, HEAD])
def test_tied_matrix_is_held_once(folder, dropped):
    edit_tensors(folder, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}))
    expected, untied_bytes = logits(folder), taut.Model(folder, "cpu").weight_bytes
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: tensors.pop(dropped, None))
    np.testing.assert_array_equal(logits(folder), expected)
    assert taut.Model(folder, "cpu").weight_bytes <= untied_bytes - 301 * 75 * 2


def test_untied_without_a_head(folder):
    edit_tensors(folder, lambda tensors: tensors.pop(HEAD))
    with pytest.raises(taut.Error, match=r"lm_head.*tie_word_embeddings"):
        logits(folder)


def test_model_too_large_for_memory(folder, device):
    """A sparse file that describes about a terabyte of weights."""
    header, _ = read_safetensors(folder / "model.safetensors")
    del header["__metadata__"]
    end = 0
    for entry in header.values():
        entry["shape"] = [{75: 4096, 101: 2**20, 301: 2**22}.get(extent, extent) for extent in entry["shape"]]
    for layer in range(2, 40):
        header |= {name.replace(".0.", f".{layer}."): dict(entry) for name, entry in header.items() if ".0." in name}
    for entry in header.values():
        entry["data_offsets"] = [end, end := end + 2 * math.prod(entry["shape"])]
    write_safetensors(folder / "model.safetensors", header, b"")
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size + end)
    sizes = {"hidden_size": 4096, "intermediate_size": 2**20, "vocab_size": 2**22, "num_hidden_layers": 40}
    edit_json(folder / "config.json", **sizes)
    with pytest.raises(taut.Error, match=rf"not enough memory on {device}\S*: the model needs 1\d{{3}}\.\d+ GB"):
        taut.Model(folder, device)


def test_context_too_large_for_memory(seeded, device):
    with pytest.raises(taut.Error, match=r"not enough memory on c.*cache for 16777216 tokens"):
        taut.Model(seeded("llama3"), device, "float32", context=2**24)


def test_progress_reaches_the_total_and_can_abandon_the_load(folder, device):
    reports = []
    taut.Model(folder, device, progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert reports[0][0] < reports[-1][0] == reports[-1][1]
    with pytest.raises(ZeroDivisionError):
        taut.Model(folder, device, progress=lambda *_: 1 / 0)
