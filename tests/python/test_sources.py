"""The paths that name a model: directories, engine files, and files that are neither."""

import os
import shutil

import pytest

import taut
from checkpoints import copy_of, edit_json

LATIN_1_NAME = os.fsdecode("modèle".encode("latin-1"))


def write_engine_file(path, **content):
    path.parent.mkdir(exist_ok=True)
    edit_json(path, runtime={"device": "cpu"}, **content)
    return path


def test_engine_file_with_an_uppercase_extension(folder, tmp_path):
    path = write_engine_file(tmp_path / "ENGINE.JSON", prefill_model_path=folder.name)
    assert taut.Model(str(path)).vocab_size == 301


def test_home_directory_in_an_engine_file(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    write_engine_file(tmp_path / "other" / "engine.json", prefill_model_path=f"~/{folder.name}")
    assert taut.Model("~/other/engine.json").vocab_size == 301


def test_relative_path_in_an_engine_file(folder, seeded, tmp_path, monkeypatch):
    path = write_engine_file(tmp_path / "other" / "engine.json", prefill_model_path=folder.name)
    monkeypatch.chdir(folder.parent)
    assert taut.Model(path).vocab_size == 301
    beside_file = copy_of(seeded("qwen3"), path.parent)
    with pytest.raises(taut.Error, match=f'could be "{beside_file}" or "{folder}"; use an absolute path'):
        taut.Model(path)
    (folder / "config.json").unlink()
    assert taut.Model(path).vocab_size == 520


def test_sampling_keys_of_the_edgefm_examples(folder, tmp_path):
    sampling = {"temperature": 1, "max_tokens": 8, "ignore_eos": False, "seed": 42}
    expected = taut.Model(folder, "cpu").generate([1, 2], top_k=0, **sampling).tokens
    path = write_engine_file(tmp_path / "engine.json", prefill_model_path=folder.name, sampling=sampling)
    assert taut.Model(path).generate([1, 2]).tokens == expected
    edit_json(folder / "generation_config.json", eos_token_id=expected[0])
    assert taut.Model(path).generate([1, 2]).tokens == expected[:1]
    edit_json(path, sampling=sampling | {"ignore_eos": True, "max_new_tokens": 5})
    assert taut.Model(path).generate([1, 2]).tokens == expected[:5]


def test_directory_name_that_is_not_utf_8(text_folder, tmp_path):
    expected = taut.Model(text_folder, "cpu").generate("a", max_tokens=3).tokens
    directory = text_folder.rename(tmp_path / LATIN_1_NAME)
    assert taut.Model(directory, "cpu").generate("a", max_tokens=3).tokens == expected
    path = write_engine_file(directory / "engine.json", prefill_model_path=".", unknown_key=1)
    with pytest.warns(RuntimeWarning, match=r"mod\\xe8le.*'unknown_key'"):
        assert taut.Model(path).generate("a", max_tokens=3).tokens == expected
    (directory / "model.safetensors").unlink()
    with pytest.raises(taut.Error, match=r'mod\\xe8le" has neither model\.safetensors'):
        taut.Model(directory, "cpu")


def test_gguf_file_and_its_directory(tmp_path):
    (tmp_path / "model.GGUF").write_bytes(b"GGUF")
    for source in (tmp_path / "model.GGUF", tmp_path):
        with pytest.raises(taut.Error, match=r"GGUF is not supported: use a checkpoint with config\.json"):
            taut.Model(source)


def test_adapter_is_rejected(folder, tmp_path):
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA")
    shutil.copy(tmp_path / "adapter_config.json", folder)
    for source in (folder, tmp_path):
        with pytest.raises(taut.Error, match=r'adapter_config\.json" describes a PEFT adapter.*merge_and_unload'):
            taut.Model(source)


def test_dangling_link_is_not_an_absent_file(folder):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("deleted_blob")
    with pytest.raises(taut.Error, match=r"cannot open .*generation_config\.json"):
        taut.Model(folder)
