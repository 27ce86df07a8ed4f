"""Runs every engine on every form of every model."""

import contextlib
import hashlib
import importlib.util
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import date
from pathlib import Path

from taut._native import Error, check_config
from taut.bench import concurrency, llama_cpp, machine, timing
from taut.bench.jobs import Figures, Job
from taut.bench.results import Results, Row
from taut.bench.seeded import seeded_checkpoint
from taut.bench.shapes import SHAPES, Shape, text_config
from taut.files import expand_path
from taut.hub import find_checkpoint

ENGINES = {
    "taut": "Taut",
    "transformers": "Transformers",
    "transformers-compiled": "Transformers compiled",
    "llama.cpp": "llama.cpp",
}
# The integer types have a 16-bit scale for every 32 values.
BITS = {"int4": 4.5, "int8": 8.5, "float32": 32}


def missing(peer: str, device: str, *, concurrent: bool = False) -> str | None:
    """Why a peer cannot run here."""
    if peer == "llama.cpp":
        return llama_cpp.missing(device, concurrent=concurrent)
    if concurrent:
        return "--concurrency does not support it"
    absent = [package for package in ("torch", "transformers") if not importlib.util.find_spec(package)]
    return f"the {absent[0]} package is not installed" if absent else None


@dataclass(frozen=True)
class Matrix:
    models: Sequence[str]
    peers: Sequence[str]
    quantizations: Sequence[str | None]
    kv_caches: Sequence[str | None]
    graphs: Sequence[bool]
    common: Job
    """What all jobs share."""
    startup: bool = False
    checkpoints: Path | None = None

    def run(self, results: Results, announce: Callable[[str], None]) -> None:
        """Adds to `results` as it goes, so that an interrupted run keeps what it has measured."""
        real = {model: _find_real(model) for model in self.models if model not in SHAPES}
        bandwidth = machine.bandwidth(self.common.device, self.common.threads)
        results.setting |= machine.describe(self.common.device, self.common.threads)
        results.setting |= {"Bandwidth": f"{bandwidth / 1e9:,.1f} GB/s", "Date": str(date.today())}
        results.setting["Runs"] = f"medians of {self.common.runs}"
        for model in self.models:
            with contextlib.ExitStack() as scope:
                store = self.checkpoints or Path(scope.enter_context(tempfile.TemporaryDirectory(prefix="taut-bench-")))
                folder = real.get(model) or seeded_checkpoint(SHAPES[model], store / model)
                for engine, job in self._jobs(folder):
                    blank = _blank_row(model, engine, job)
                    announce(f"{model}: {blank.setup}")
                    try:
                        results.setting[blank.engine], figures = self._measure(engine, job, store)
                    except Exception as error:  # A peer can raise anything, and the other rows still count.
                        results.failures.append(f"{model} with {blank.setup}: {error}")
                        announce(f"failed: {error}")
                        continue
                    for one in figures:
                        cached_token_count = (one.concurrency or 1) * (one.prompt_tokens + one.new_tokens // 2)
                        floor = 1e3 * _bytes_per_token(job, cached_token_count) / bandwidth
                        results.rows.append(replace(blank, **asdict(replace(one, floor_ms=floor))))

    def _jobs(self, folder: Path) -> Iterator[tuple[str, Job]]:
        """Peers follow Taut closely, so that a machine whose speed drifts treats them alike."""
        for quantize, kv_cache in itertools.product(self.quantizations, self.kv_caches):
            job = replace(self.common, folder=folder, quantize=quantize, kv_cache=kv_cache)
            for engine in ("taut", *self.peers):
                if not engine.startswith("transformers"):
                    yield from ((engine, replace(job, graphs=graphs)) for graphs in self.graphs)
        for engine in self.peers:
            if engine.startswith("transformers"):
                yield engine, replace(self.common, folder=folder, graphs=engine == "transformers-compiled")

    def _measure(self, engine: str, job: Job, store: Path) -> tuple[str, list[Figures]]:
        if engine == "llama.cpp":
            measure = llama_cpp.measure_concurrent if job.concurrency else llama_cpp.measure
            return measure(job, store / "gguf" / _fingerprint(job.folder))
        if engine != "taut":
            return timing.run_in_process(timing.measure_requests, _load_transformers, job)
        if job.concurrency:
            version, figures = timing.run_in_process(concurrency.measure_batches, job)
        else:
            version, figures = timing.run_in_process(timing.measure_requests, timing.TautEngine, job)
        startup = timing.startup_seconds(job) if self.startup and job.graphs else None
        return version, [replace(one, startup_s=startup) for one in figures]


def _find_real(model: str) -> Path:
    if "/" not in model and not expand_path(model).exists():
        raise Error(f"{model!r} is not a folder, a hub name (OWNER/NAME) or one of the shapes: {', '.join(SHAPES)}")
    folder = find_checkpoint(model)
    check_config(folder)
    return folder


def _load_transformers(job: Job) -> timing.Engine:
    from taut.bench.transformers_engine import TransformersEngine

    return TransformersEngine(job)


def _blank_row(model: str, engine: str, job: Job) -> Row:
    packing = text_config(job.folder).get("quantization_config") or {}
    return Row(
        model=model,
        seeded=model in SHAPES,
        engine=ENGINES[engine],
        precision=job.quantize or packing.get("quant_method") or _float_type(job),
        kv_cache=job.kv_cache,
        graphs=None if job.device == "cpu" else job.graphs,
        prompt_tokens=0,
        new_tokens=0,
    )


def _float_type(job: Job) -> str:
    config = text_config(job.folder)
    return job.dtype if job.dtype != "auto" else config.get("dtype") or config.get("torch_dtype") or "auto"


def _bytes_per_token(job: Job, context: int) -> float:
    """From the shape and the nominal bits, so that every engine is held to the same floor."""
    floats = BITS.get(_float_type(job), 16)
    layers, head = (BITS[job.quantize], BITS["int8"]) if job.quantize else (floats, floats)
    if packing := text_config(job.folder).get("quantization_config"):
        layers = packing.get("bits", 4)
    return Shape.of(job.folder).bytes_per_token(context, layers, head, BITS[job.kv_cache] if job.kv_cache else floats)


def _fingerprint(folder: Path) -> str:
    """Changes with the checkpoint's files, so that a stale export is never timed."""
    files = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(folder.iterdir())]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]
