"""`taut bench`: its checkpoints, its exports, its figures and its reports."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM

import taut
from checkpoints import LLAMA3_ROPE, random_ids, reference_logits, relative_error, seeded_model, shape
from taut.bench import llama_cpp, report
from taut.bench.results import Results, read_imported
from taut.bench.seeded import seeded_checkpoint
from taut.bench.shapes import SHAPES, Shape
from taut.cli import main

needs_llama_cpp = pytest.mark.skipif(bool(llama_cpp.missing("cpu")), reason=str(llama_cpp.missing("cpu")))
QUICK = ["--prompts", "9", "40", "--new", "3", "--runs", "1", "--threads", "1"]
FOREIGN = {"engine": "Edge", "model": "TINY", "prompt_tokens": 9, "new_tokens": 3, "prefill_ms": 2, "decode_ms": 0.5}


def figures_file(folder, *results, **rest):
    path = folder / "figures.json"
    path.write_text(json.dumps({"results": results, **rest}), encoding="utf-8-sig")
    return path


@pytest.mark.parametrize("name", [name for name in SHAPES if SHAPES[name].model_type not in ("llama", "qwen2")])
def test_each_familys_seeded_checkpoint_is_whole(tmp_path, name):
    sizes = replace(SHAPES[name], hidden_size=16, intermediate_size=32, vocab_size=300)
    small_settings = {"pad_token_id": 0, "moe_intermediate_size": 8, "num_experts": 16}
    small_settings = {key: value for key, value in small_settings.items() if key in {"pad_token_id", *sizes.settings}}
    if sizes.model_type == "gemma4_text":
        # With an attention scale of 1, each seeded layer amplifies rounding errors.
        sizes = replace(sizes, num_hidden_layers=10)
        small_settings |= {"layer_types": sizes.settings["layer_types"][:10], "num_kv_shared_layers": 5}
        small_settings["vocab_size_per_layer_input"] = 300
    sizes = replace(sizes, settings=sizes.settings | small_settings)
    directory = seeded_checkpoint(sizes, tmp_path / "model")
    model, loading = AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert not any(loading.values())
    matrices = [p for key, p in model.named_parameters(remove_duplicate=False) if p.ndim == 2 and "embed" not in key]
    expected = sum(matrix.nbytes for matrix in matrices)
    expected += sum(p.nbytes for key, p in model.named_parameters() if ".experts." in key) * 8 / 16
    # Transformers writes other keys, such as layer_types.
    model.config.save_pretrained(tmp_path / "saved")
    state_bytes = sizes.bytes_per_token(0, 0, 0, 0)
    for parsed in (Shape.of(directory), Shape.of(tmp_path / "saved")):
        assert parsed.bytes_per_token(0, 16, 16, 16) == expected + state_bytes
        assert parsed.bytes_per_token(1000, 16, 16, 16) == sizes.bytes_per_token(1000, 16, 16, 16)
    ids = list(range(1, 9))
    logits = taut.Model(directory, "cpu", "float32", context=16).logits(ids)
    assert relative_error(logits, reference_logits(directory, ids)) < 1e-4


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("qwen2", True), ("qwen3", True)])
def test_seeded_checkpoints_are_whole(tmp_path, family, tied):
    sizes = Shape(family, 96, 136, 2, 4, 2, 24, 12000, tied)
    folder = seeded_checkpoint(sizes, tmp_path / "model")
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    assert all(0.01 < parameter.float().std() < 0.03 for parameter in model.parameters())
    assert Shape.of(folder) == sizes
    matrices = [p for name, p in model.named_parameters() if p.ndim == 2 and (tied or "embed" not in name)]
    assert sizes.bytes_per_token(0, 16, 16, 16) == sum(matrix.nbytes for matrix in matrices)

    loaded = taut.Model(folder, "cpu", "float32", context=256)
    assert sizes.bytes_per_token(256, 0, 0, 32) == 2 * 2 * 2 * 24 * 256 * 4
    ids = loaded.encode([{"role": "user", "content": "hello"}])
    assert relative_error(loaded.logits(ids), reference_logits(folder, ids)) < 1e-4


def test_a_kept_checkpoint_is_reused_and_nothing_else_is_replaced(tmp_path):
    folder = seeded_checkpoint(SHAPES["tiny"], tmp_path / "tiny")
    stamps = {file: file.stat().st_mtime_ns for file in folder.iterdir()}
    assert seeded_checkpoint(SHAPES["tiny"], folder) == folder
    with pytest.raises(taut.Error, match="something other"):
        seeded_checkpoint(replace(SHAPES["tiny"], hidden_size=64), folder)
    assert stamps == {file: file.stat().st_mtime_ns for file in folder.iterdir()}
    assert list(tmp_path.iterdir()) == [folder]


def test_the_matrix_without_pytorch(tmp_path, device):
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    figures = figures_file(tmp_path, FOREIGN, setting={"GPU": "Orin"})
    options = ["--device", device, "--peers", "none", "--sampled", "--startup", "--import", figures, "--report", "out"]
    command = [sys.executable, "-m", "taut", "bench", "tiny", *QUICK, *options]
    table = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout
    content = json.loads((tmp_path / "out" / "results.json").read_text())
    *rows, imported = content["results"]

    graphs = [None] if device == "cpu" else [True, False]
    assert [(row.get("graphs"), row["prompt_tokens"]) for row in rows] == [(g, n) for g in graphs for n in (9, 40)]
    bandwidth = float(content["setting"]["Bandwidth"].split()[0].replace(",", "")) * 1e9
    weights, cache_per_token = 2 * (2 * (128 * 384 + 3 * 128 * 256) + 2048 * 128), 2 * 2 * 2 * 64
    for row in rows:
        read = weights + cache_per_token * (row["prompt_tokens"] + 1)
        assert row["floor_ms"] == pytest.approx(1e3 * read / bandwidth, rel=0.03)
        assert row["floor_share"] == row["floor_ms"] / row["decode_ms"]
        assert 0 < 2 * row["decode_ms"] < row["total_ms"]
        assert min(row["prefill_ms"], row["sampled_decode_ms"], row["host_peak_mb"]) > 0
        assert ("device_peak_mb" in row) == (device == "cuda")
    assert rows[0]["startup_s"] > 0
    assert imported == FOREIGN | {"total_ms": 3, "imported_from": "figures.json; GPU: Orin"}
    assert "[imported] Edge" in table.splitlines()[1 + len(graphs)]
    assert len(read_imported(tmp_path / "out" / "results.json")) == len(rows) + 1


@pytest.mark.parametrize("peer", ["transformers", pytest.param("llama.cpp", marks=needs_llama_cpp)])
def test_peers(peer, capsys, monkeypatch):
    monkeypatch.setattr("taut.bench.machine.bandwidth", lambda *_: 1e10)
    assert main(["bench", "tiny", *QUICK, "--device", "cpu", "--peers", peer, "--json"]) == 0
    content = json.loads(capsys.readouterr().out)
    ours, _, theirs, _ = content["results"]
    assert theirs["engine"].lower() == peer
    assert theirs["engine"] in content["setting"]
    assert theirs["floor_ms"] == ours["floor_ms"]
    assert theirs["weights_mb"] == pytest.approx(1.12, abs=0.01)
    assert 0 < theirs["decode_ms"] < theirs["total_ms"]


@pytest.mark.parametrize("peer", ["none", pytest.param("llama.cpp", marks=needs_llama_cpp)])
def test_concurrent_clients(peer, device, tmp_path, capsys, monkeypatch):
    if peer != "none" and (reason := llama_cpp.missing(device, concurrent=True)):
        pytest.skip(reason)
    monkeypatch.setattr("taut.bench.machine.bandwidth", lambda *_: 1e10)
    options = ["--prompts", "200", "--new", "5", "--concurrency", "6", "1", "--runs", "1", "--threads", "1"]
    options += ["--device", device, "--graphs", "on", "--peers", peer, "--sampled", "--report", str(tmp_path)]
    assert main(["bench", "tiny", *options]) == 0
    assert "Output tok/s" in capsys.readouterr().out
    rows = read_imported(tmp_path / "results.json")
    engines = ["Taut"] if peer == "none" else ["Taut", peer]
    assert [(row.engine, row.concurrency) for row in rows] == [(e, count) for e in engines for count in (1, 6)]
    for row in rows:
        assert row.output_tokens_per_s == pytest.approx(1e3 * row.concurrency * 5 / row.total_ms)
        assert row.decode_tokens_per_s == pytest.approx(1e3 * row.concurrency / row.decode_ms)
    assert rows[1].floor_ms - rows[0].floor_ms == pytest.approx(1e3 * 5 * 202 * (2 * 2 * 2 * 64) / 1e10)
    assert rows[1].sampled_decode_ms > 0
    assert [len(group) for group in Results(rows=rows).groups()] == [len(engines)] * 2


def test_transformers_is_no_peer_for_concurrent_clients(capsys):
    assert main(["bench", "tiny", "--concurrency", "2", "--peers", "transformers"]) == 1
    assert "--concurrency does not support it" in capsys.readouterr().err


def test_results_without_concurrency_load_whole(tmp_path):
    entry = FOREIGN | {"precision": "int4", "kv_cache": "int8", "graphs": True, "seeded": True, "imported_from": "x"}
    entry |= {"total_ms": 4, "sampled_decode_ms": 0.6, "floor_ms": 0.25, "floor_share": 0.5, "startup_s": 1}
    entry |= {"weights_mb": 2, "host_peak_mb": 3, "device_peak_mb": 4}
    rows = read_imported(figures_file(tmp_path, entry, setting={}, failures=[]))
    assert json.loads(Results(rows=rows).as_json())["results"] == [entry]
    assert "Clients" not in report.as_text(Results(rows=rows))


def test_the_batching_benchmark_prints_three_figures(device):
    command = [sys.executable, Path(__file__).parents[2] / "bench/batching.py", "tiny", "--device", device]
    command += ["--history", "200", "--long-prompt", "600", "--streams", "2", "--runs", "1", "--context", "100000"]
    rows = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout.splitlines()[1:]
    assert [re.search(r"  -?\d+\.\d\d (\w+)  ", row)[1] for row in rows] == ["times", "steps", "ms"]


def test_a_failure_keeps_the_other_rows(folder, capsys, monkeypatch):
    monkeypatch.setattr("taut.bench.machine.bandwidth", lambda *_: 1e10)
    (folder / "model.safetensors").write_bytes(b"cut")
    assert main(["bench", str(folder), "tiny", *QUICK, "--device", "cpu", "--peers", "none", "--json"]) == 1
    content = json.loads(capsys.readouterr().out)
    assert [row["model"] for row in content["results"]] == ["tiny", "tiny"]
    assert "model.safetensors" in content["failures"][0]


def test_sigterm_keeps_the_rows_and_leaves_no_files(tmp_path):
    program = "import sys, taut.cli, taut.bench.machine as m; m.bandwidth = lambda *_: 1e10; sys.exit(taut.cli.main())"
    options = [*QUICK, "--device", "cpu", "--peers", "none", "--json", "--quantize", "none", "int8", "int4"]
    command = [sys.executable, "-c", program, "bench", "tiny", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as process:
        assert any("int8" in line for line in process.stderr)
        time.sleep(0.1)  # Into the job.
        process.terminate()
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, list(tmp_path.iterdir())) == (130, [])
    assert json.loads(output)["results"][0]["precision"] == "bfloat16"


def test_a_mistyped_shape_is_answered_with_the_shapes(capsys):
    assert main(["bench", "qwen2.5-0.6b", "--peers", "none"]) == 1
    assert "qwen2.5-0.5b" in capsys.readouterr().err


@needs_llama_cpp
@pytest.mark.parametrize(
    "settings",
    [
        shape("llama", 64, 96, 4, 2, 300, head_dim=32, attention_bias=True, rope_parameters=LLAMA3_ROPE),
        shape("qwen2", 128, 96, 4, 2, 300, tie_word_embeddings=True),
        shape("qwen3", 64, 96, 4, 2, 300, head_dim=32),
    ],
    ids=lambda settings: settings["model_type"],
)
def test_llama_cpp_computes_the_exported_model(tmp_path, settings):
    folder = seeded_checkpoint(replace(SHAPES["tiny"], vocab_size=300), tmp_path / "model")  # For its tokenizer.
    for file in folder.glob("model*"):
        file.unlink()
    seeded_model(settings).save_pretrained(folder)
    text = " ".join("".join(map(chr, np.add(random_ids(3, 26, seed), 97))) for seed in range(30))
    command = ["llama-debug", "-m", llama_cpp.gguf_file(folder, tmp_path), "-p", text, "-t", "1", "-c", "256"]
    subprocess.run([*command, "--save-logits", "--logits-output-dir", tmp_path], check=True, capture_output=True)
    ids = taut.Model(folder, "cpu", context=256).encode(text)
    assert np.fromfile(tmp_path / "llamacpp-original-tokens.bin", np.int32).tolist() == ids
    logits = np.fromfile(tmp_path / "llamacpp-original.bin", np.float32)
    assert relative_error(logits, reference_logits(folder, ids)[-1]) < 0.01


def test_names_stay_text(tmp_path):
    name = "<b>a</b>|*b* `c` [d](e) ![f](g) &lt; \\_ ~~h~~\n# i\x1b\ud800"
    shown = "<b>a</b>|*b* `c` [d](e) ![f](g) &lt; \\_ ~~h~~ # i"
    path = figures_file(tmp_path, FOREIGN | {"engine": "<script/>", "model": name}, setting={name: name})
    results = Results(rows=read_imported(path), failures=[name])
    report.write_report(results, tmp_path)

    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse((tmp_path / "report.md").read_text())
    spans = [span for block in blocks for span in block.children or []]
    assert [span.type for span in spans if span.type != "text"] == ["image"]
    assert sum(shown in span.content for span in spans) == 3
    chart = ElementTree.parse(tmp_path / "chart.svg")
    assert {element.tag.split("}")[1] for element in chart.iter()} == {"svg", "rect", "text"}
    assert shown in "".join(chart.getroot().itertext())
    assert "\x1b" not in report.as_text(results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decode_ms": "1,5"}, "result 2: 'decode_ms' must be a number"),
        ({"decode_ms": float("nan")}, "must be a number"),
        ({"new_tokens": 1.5}, "whole number"),
        ({"decode": 1}, "unknown key 'decode'"),
        ({"engine": None}, "lacks 'engine'"),
        ({"graphs": "off"}, "true or false"),
        ({"prefill_ms": None, "decode_ms": None}, "has none of"),
    ],
)
def test_bad_imports_are_refused_before_any_run(tmp_path, capsys, change, message):
    assert main(["bench", "--import", str(figures_file(tmp_path, FOREIGN, FOREIGN | change))]) == 1
    assert message in capsys.readouterr().err
