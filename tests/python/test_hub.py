"""Downloads and the cache, with the real client and a mock Hub."""

import errno
import os
import shutil
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api, hf_hub_download, snapshot_download

import taut
from checkpoints import SHAPES, edit_json, seeded_model
from mock_hub import REPOSITORY_ID, MockHub
from scripted import TEMPLATE, write_byte_tokenizer
from taut.hub import find_checkpoint

AUTO_CLASS_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


@pytest.fixture
def hub(text_folder, tmp_path, monkeypatch):
    edit_json(text_folder / "tokenizer_config.json", remove=["chat_template"])
    (text_folder / "chat_template.jinja").write_text(TEMPLATE)
    edit_json(text_folder / "generation_config.json", eos_token_id=7)
    with MockHub(text_folder) as hub:
        url_template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": url_template, "HF_HUB_ETAG_TIMEOUT": 10}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def disconnect(hub):
    hub.shutdown()
    hub.server_close()


def cache_files(names):
    """One request for each file, as Transformers makes them. It leaves no listing of the commit."""
    for name in names:
        hf_hub_download(REPOSITORY_ID, name)


def shard_weights(directory):
    (directory / "model.safetensors").unlink()
    seeded_model(SHAPES["llama"]).save_pretrained(directory, max_shard_size="200KB")
    write_byte_tokenizer(directory)


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_timeout_that_the_system_cannot_represent_is_capped(hub, name, monkeypatch):
    monkeypatch.setattr(constants, name, 10**15)
    assert taut.Model(REPOSITORY_ID, "cpu").vocab_size == 301


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    shard_weights(hub.directory)
    expected = sorted(hub.read_files())
    for stray in ("consolidated.safetensors", "model.safetensors", "pytorch_model.bin", "modeling.py"):
        (hub.directory / stray).write_text(stray)
    assert taut.Model(REPOSITORY_ID, "cpu").vocab_size == 301
    assert sorted(hub.downloaded_files) == expected
    hub.request_count = 0
    assert taut.Model(REPOSITORY_ID, "cpu").vocab_size == 301
    assert hub.request_count == 0


@pytest.mark.parametrize(
    "name",
    [
        "adapter_config.json",
        "quantize_config.json",
        "quant_config.json",
        "added_tokens.json",
        "special_tokens_map.json",
        "preprocessor_config.json",
        "processor_config.json",
        "chat_template.json",
        "additional_chat_templates/tool_use.jinja",
    ],
)
def test_every_file_that_changes_results_is_downloaded(hub, monkeypatch, name):
    cache_files(hub.read_files())
    (hub.directory / name).parent.mkdir(exist_ok=True)
    (hub.directory / name).write_text("{}")
    monkeypatch.setattr(taut.hub, "check_config", lambda directory: None)
    assert (find_checkpoint(REPOSITORY_ID) / name).read_text() == "{}"


def test_a_partial_cache_is_completed_at_its_own_commit(hub):
    cache_files(AUTO_CLASS_FILES)
    cached_commit, hub.head_commit, hub.downloaded_files = hub.head_commit, "b" * 40, []
    model = taut.Model(REPOSITORY_ID, "cpu")
    assert model.has_chat_template
    assert 7 in model.eos_tokens
    assert model.folder.name == cached_commit
    assert sorted(hub.downloaded_files) == ["chat_template.jinja", "generation_config.json"]


def test_an_interrupted_download_resumes(hub):
    shard_weights(hub.directory)
    shard = min(find_checkpoint(REPOSITORY_ID).glob("*.safetensors"))
    shard.resolve().unlink()
    hub.downloaded_files = []
    assert taut.Model(REPOSITORY_ID, "cpu").vocab_size == 301
    assert hub.downloaded_files == [shard.name]


def test_a_stale_index_falls_back_to_the_unsharded_weights(hub):
    edit_json(hub.directory / "model.safetensors.index.json", weight_map={"a": "model-00001-of-00002.safetensors"})
    assert (find_checkpoint(REPOSITORY_ID) / "model.safetensors").exists()


def test_offline_the_missing_files_are_named(hub, monkeypatch):
    cache_files(AUTO_CLASS_FILES)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(taut.Error, match=r"lacks generation_config\.json, chat_template\.jinja, .*HF_HUB_OFFLINE"):
        taut.Model(REPOSITORY_ID, "cpu")


def test_offline_an_image_model_needs_its_processor_config(hub):
    edit_json(hub.directory / "config.json", vision_config={})
    cache_files(hub.read_files())
    disconnect(hub)
    with pytest.raises(taut.Error, match=r"lacks preprocessor_config\.json, .*is unreachable"):
        taut.Model(REPOSITORY_ID, "cpu")


@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this client stores no listing")
def test_offline_any_listed_file_is_required(hub):
    (hub.directory / "added_tokens.json").write_text("{}")
    snapshot_download(REPOSITORY_ID, ignore_patterns="added_tokens.json")
    disconnect(hub)
    with pytest.raises(taut.Error, match=r"lacks added_tokens\.json, which cannot be downloaded"):
        taut.Model(REPOSITORY_ID, "cpu")


@pytest.mark.parametrize("has_listing", [False, True])
def test_offline_a_complete_cache_loads(hub, has_listing):
    snapshot_download(REPOSITORY_ID) if has_listing else cache_files(hub.read_files())
    disconnect(hub)
    assert taut.Model(REPOSITORY_ID, "cpu").has_chat_template


def test_an_unsupported_model_is_rejected_before_its_weights_are_downloaded(hub):
    edit_json(hub.directory / "config.json", model_type="mamba")
    with pytest.raises(taut.Error, match="mamba"):
        taut.Model(REPOSITORY_ID)
    assert "model.safetensors" not in hub.downloaded_files


@pytest.mark.parametrize(
    ("route", "status", "headers", "message"),
    [
        ("file", 401, {"X-Error-Code": "GatedRepo"}, r"gated; request access at http://\S+/maker/tiny, then log in"),
        ("file", 403, {"X-Error-Code": "GatedRepo"}, "the model is gated"),
        ("api", 401, {"X-Error-Code": "RepoNotFound"}, "has no such model, or it is private; check the name"),
        ("api", 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "Invalid cred.*valid token"),
        ("file", 403, {"X-Error-Message": "No scope"}, r"denied access \(HTTP 403: No scope\)"),
        ("api", 429, {}, r"rate-limiting \(HTTP 429\); retry later"),
        ("api", 503, {}, r"unavailable \(HTTP 503\); retry later"),
    ],
)
def test_http_errors_give_the_cause_and_the_next_step(hub, route, status, headers, message):
    setattr(hub, f"{route}_error", (status, headers))
    with pytest.raises(taut.Error, match=f"'maker/tiny' is not a directory, and cannot be downloaded: .*{message}"):
        taut.Model(REPOSITORY_ID)


def test_no_network(hub):
    disconnect(hub)
    with pytest.raises(taut.Error, match=r"is unreachable \(.*refused.*\); check the network connection"):
        taut.Model(REPOSITORY_ID)


@pytest.mark.parametrize(
    ("code", "message"),
    [(errno.ENOSPC, r"cache \S+ is full; free some space"), (errno.EACCES, "is not writable.*set HF_HUB_CACHE")],
)
def test_the_cache_cannot_be_written(hub, monkeypatch, code, message):
    def fail_to_write(*arguments, **options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(file_download, "http_get", fail_to_write)
    with pytest.raises(taut.Error, match=message):
        taut.Model(REPOSITORY_ID)


def test_local_sources_that_are_not_checkpoints(text_folder, tmp_path):
    for source, message in [
        ("./missing", r"no checkpoint directory '\./missing'"),
        (text_folder / "missing", "no checkpoint directory"),
        (text_folder / "config.json", "is a file"),
        (shutil.copy(text_folder / "config.json", tmp_path / "notes.txt"), "is a file"),
        (tmp_path, r"config\.json"),
        (None, "hub name or a directory"),
    ]:
        with pytest.raises(taut.Error, match=message):
            taut.Model(source)
