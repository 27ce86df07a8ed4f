"""Times llama.cpp through its own programs, llama-quantize, llama-bench and llama-batched-bench."""

import importlib.util
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from taut._native import Error
from taut.bench.jobs import Figures, Job, gpu_index, resident_peak

TYPES = {"int8": "Q8_0", "int4": "Q4_0", "bfloat16": "BF16", "float16": "F16", "float32": "F32"}


def missing(device: str, *, concurrent: bool = False) -> str | None:
    """What has to be installed first."""
    if not (shutil.which("llama-bench") and shutil.which("llama-quantize")):
        return "llama-bench and llama-quantize are not on the path"
    if concurrent and not shutil.which("llama-batched-bench"):
        return "llama-batched-bench is not on the path"
    if device != "cpu" and "CUDA" not in _run(["llama-bench", "--list-devices"])[0]:
        return "llama-bench was built without CUDA"
    return None if importlib.util.find_spec("gguf") else "the gguf package is not installed"


def gguf_file(folder: Path, store: Path, kind: str | None = None, *, pure: bool = True) -> Path:
    """The checkpoint as a file in `store`, which is for this checkpoint alone. A file that is there is reused.

    `kind` is one of llama-quantize's types, or None for the checkpoint's own. With `pure` the bits are Taut's: that
    type in every layer, and at least 8 in the head. Without it llama.cpp chooses its own mix.
    """
    target = store / f"{kind or 'original'}{'' if pure else '-mixed'}.gguf"
    if not target.exists():
        store.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store) as scratch:
            draft = Path(scratch, target.name)
            if kind:
                head = "Q8_0" if kind.startswith("Q") else kind
                mix = ["--pure", "--output-tensor-type", head, "--token-embedding-type", head] if pure else []
                _run(["llama-quantize", *mix, gguf_file(folder, store), draft, kind])
            else:
                from taut.bench.gguf_export import export

                export(folder, draft)
            draft.rename(target)
    return target


def measure(job: Job, store: Path) -> tuple[str, list[Figures]]:
    """The version, and the figures of whichever of its two attention kernels is faster for each."""
    model = gguf_file(job.folder, store, TYPES.get(job.quantize or job.dtype))
    figures = []
    for length in job.prompts:
        prefills, prefill_peak = bench(model, job, "-p", length, "-n", 0)
        decodes, decode_peak = bench(model, job, "-p", 0, "-n", ",".join(map(str, job.new_tokens)), "-d", length)
        prefill = min(map(median_ms, prefills))
        for count in job.new_tokens:
            decode = min(median_ms(test) for test in decodes if test["n_gen"] == count) / count
            figures.append(
                Figures(
                    prompt_tokens=length,
                    new_tokens=count,
                    prefill_ms=prefill,
                    decode_ms=decode,
                    total_ms=prefill + decode * (count - 1),
                    weights_mb=prefills[0]["model_size"] / 1e6,
                    host_peak_mb=max(prefill_peak, decode_peak) / 1e6,
                )
            )
    return _describe_build(prefills[0], model, job), figures


def measure_concurrent(job: Job, store: Path) -> tuple[str, list[Figures]]:
    """The version, and llama-batched-bench's figures for each size and number of clients."""
    model = gguf_file(job.folder, store, TYPES.get(job.quantize or job.dtype))
    figures = []
    for length, count, clients in itertools.product(job.prompts, job.new_tokens, job.concurrency):
        records, peak_bytes = _run_batched_bench(model, job, length, count, clients)
        prefill_ms, decode_ms, total_ms = (
            1e3 * statistics.median(record[key] for record in records) for key in ("t_pp", "t_tg", "t")
        )
        figures.append(
            Figures(
                prompt_tokens=length,
                new_tokens=count,
                concurrency=clients,
                prefill_ms=prefill_ms,
                decode_ms=decode_ms / count,
                total_ms=total_ms,
                # Its own "speed" counts the prompts' tokens too.
                output_tokens_per_s=1e3 * clients * count / total_ms,
                decode_tokens_per_s=1e3 * clients * count / decode_ms,
                host_peak_mb=peak_bytes / 1e6,
            )
        )
    return _describe_build(bench(model, replace(job, runs=1), "-p", 1, "-n", 0)[0][0], model, job), figures


def _run_batched_bench(
    model: Path, job: Job, length: int, count: int, clients: int
) -> tuple[list[dict[str, Any]], int]:
    """The record of each run after the warm-up, and the peak resident bytes."""
    # It skips a test that exceeds the context, and has no option to repeat one.
    sizes = ["-c", clients * (length + count), "-npp", length, "-ntg", count]
    # The first run is a warm-up. The last is extra, since its logging thread may lose the last line at exit.
    sizes += ["-npl", ",".join([str(clients)] * (job.runs + 2))]
    cache_types = ["-ctk", "q8_0", "-ctv", "q8_0"] if job.kv_cache else []
    command = ["llama-batched-bench", "-m", model, "-t", job.threads, "-fa", "on", "-b", 2048, "-ub", 2048]
    command += ["--output-format", "jsonl", *sizes, *cache_types, *_get_device_options(job)]
    output, peak_bytes = _run(command, _get_environment(job))
    records = [json.loads(record) for record in re.findall(r'\{"n_kv_max".*\}', output)]
    if len(records) < 1 + job.runs:
        raise Error(f"llama-batched-bench reported {len(records)} runs, expected {job.runs + 2}")
    return records[1 : 1 + job.runs], peak_bytes


def _describe_build(test: dict[str, Any], model: Path, job: Job) -> str:
    """`test` is a record of llama-bench."""
    return "build {build_number} ({build_commit}; {backends})".format(**test) + _cpu_features(model, job)


def _get_device_options(job: Job) -> list[object]:
    gpu = gpu_index(job.device)
    return ["-dev", "none", "-ngl", 0] if gpu is None else ["-dev", f"CUDA{gpu}", "-ngl", 999]


def _get_environment(job: Job) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(job.threads)} | ({} if job.graphs else {"GGML_CUDA_DISABLE_GRAPHS": "1"})


def _cpu_features(model: Path, job: Job) -> str:
    """Some packages are built without SIMD, and are then several times slower. llama-bench does not tell."""
    sibling = Path(shutil.which("llama-bench") or "").with_name("llama-perplexity")
    if job.device != "cpu" or not sibling.exists():
        return ""
    command = [sibling, "-m", model, "-p", "x", "-c", "32", "-dev", "none", "--no-warmup", "--no-repack"]
    log = subprocess.run(list(map(str, command)), capture_output=True, errors="replace", check=False).stderr
    return ", with " + " ".join(re.findall(r"(\w+) = 1 \|", log.partition("| CPU :")[2].partition("\n")[0]))


def bench(model: Path, job: Job, *sizes: object, flash_attention: str = "0,1") -> tuple[list[dict[str, Any]], int]:
    """llama-bench's record of each test, and its peak resident bytes."""
    # Its quantised cache needs flash attention.
    attention = ["-fa", "1", "-ctk", "q8_0", "-ctv", "q8_0"] if job.kv_cache else ["-fa", flash_attention]
    command = ["llama-bench", "-m", model, "-t", job.threads, "-r", job.runs, "-o", "json"]
    output, peak = _run([*command, *attention, *_get_device_options(job), *sizes], _get_environment(job))
    return json.loads(output), peak


def median_ms(test: dict[str, Any]) -> float:
    return float(statistics.median(test["samples_ns"]) / 1e6)


def _run(command: list[object], environment: dict[str, str] | None = None) -> tuple[str, int]:
    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | (environment or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    ) as process:
        peak = 0
        while True:
            peak = max(peak, resident_peak(process.pid))
            try:
                output, errors = process.communicate(timeout=0.02)
                break
            except subprocess.TimeoutExpired:
                continue
    if process.returncode:
        raise Error(f"{command[0]} failed with status {process.returncode}: {' '.join(errors.splitlines()[-3:])}")
    return output, peak
