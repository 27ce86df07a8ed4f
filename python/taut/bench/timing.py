"""Times an engine that runs inside Python: Taut, or Transformers."""

import multiprocessing
import random
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, Protocol

import taut
from taut._native import bench as native
from taut.bench.jobs import Figures, Job, gpu_index, resident_peak

GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1.0}
SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}


class Engine(Protocol):
    version: str
    vocab_size: int
    weight_bytes: int

    def request(self, prompt: list[int], count: int, sampling: dict[str, Any]) -> float:
        """Generates exactly `count` tokens, and returns the seconds that the first one took."""


def load_model(job: Job, cache_tokens: int, max_sequences: int | None = None) -> taut.Model:
    return taut.Model(
        job.folder,
        job.device,
        job.dtype,
        job.quantize,
        context=max(job.prompts) + max(job.new_tokens),
        max_sequences=max_sequences,
        cache_tokens=cache_tokens,
        threads=job.threads,
        graphs=job.graphs,
        kv_cache=job.kv_cache,
    )


def create_cache_salt() -> str:
    """A salt that no earlier request had, so that the prefix cache is cold."""
    return uuid.uuid4().hex


class TautEngine:
    def __init__(self, job: Job) -> None:
        # The KV cache holds one request, as a peer's does, so that the peak memory is comparable.
        self._model = load_model(job, cache_tokens=max(job.prompts) + max(job.new_tokens))
        self.version = f"{taut.__version__} ({self._model.kernels})"
        self.vocab_size, self.weight_bytes = self._model.vocab_size, self._model.weight_bytes

    def request(self, prompt: list[int], count: int, sampling: dict[str, Any]) -> float:
        salt = create_cache_salt()
        timings = self._model.generate(prompt, max_tokens=count, ignore_eos=True, cache_salt=salt, **sampling).timings
        if (timings.cached_tokens, timings.new_tokens) != (0, count):
            raise taut.Error(f"a timed request was not run in full: {timings}")
        return timings.prefill_seconds


def timed(work: Callable[..., Any], *arguments: Any, wait: Callable[[], object] = lambda: None) -> tuple[Any, float]:
    """The result and the milliseconds of a call. `wait` drains a device's queue, before and after."""
    wait()
    start = time.perf_counter()
    result = work(*arguments)
    wait()
    return result, 1e3 * (time.perf_counter() - start)


def run_in_process(measure: Callable[..., tuple[str, list[Figures]]], *arguments: object) -> tuple[str, list[Figures]]:
    """The engine's version and figures, from a fresh process, whose peak memory is then the engine's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(measure, *arguments).result()
        except BrokenExecutor:
            raise taut.Error("its process was killed, as happens when memory runs out") from None
        except KeyboardInterrupt:  # The pool would wait for the whole job.
            for child in multiprocessing.active_children():
                child.kill()
            raise


class MemoryMeter:
    """Measures the memory taken since its construction, without the CUDA context on the device or on the host."""

    def __init__(self, device: str) -> None:
        self._gpu, without_context = gpu_index(device), resident_peak()
        self._free_at_start = 0 if self._gpu is None else native.free_gpu_memory(self._gpu)
        self._context_on_host = resident_peak() - without_context

    def get_host_mb(self) -> float:
        return (resident_peak() - self._context_on_host) / 1e6

    def get_device_mb(self) -> float | None:
        # Another user of the GPU may have freed more than the engine took.
        return None if self._gpu is None else max(self._free_at_start - native.free_gpu_memory(self._gpu), 0) / 1e6


def measure_requests(load: Callable[[Job], Engine], job: Job) -> tuple[str, list[Figures]]:
    memory = MemoryMeter(job.device)
    engine = load(job)
    ids = random.Random(0)

    def medians_ms(length: int, count: int, sampling: dict[str, Any]) -> tuple[float, float]:
        """Of a whole request, and of each token after the first. One request goes before, to warm up."""
        totals, steps = [], []
        for _ in range(1 + job.runs):
            prompt = ids.choices(range(engine.vocab_size), k=length)
            first_seconds, total = timed(engine.request, prompt, count, sampling)
            totals.append(total)
            steps.append((total - 1e3 * first_seconds) / max(count - 1, 1))
        return statistics.median(totals[1:]), statistics.median(steps[1:])

    figures = []
    for length in job.prompts:
        prefill = medians_ms(length, 1, GREEDY)[0]
        for count in job.new_tokens:
            total, decode = medians_ms(length, count, GREEDY)
            device_mb = memory.get_device_mb()
            figures.append(
                Figures(
                    prompt_tokens=length,
                    new_tokens=count,
                    prefill_ms=prefill,
                    decode_ms=decode,
                    total_ms=total,
                    sampled_decode_ms=medians_ms(length, count, SAMPLED)[1] if job.sampled else None,
                    weights_mb=engine.weight_bytes / 1e6,
                    host_peak_mb=memory.get_host_mb(),
                    device_peak_mb=device_mb,
                )
            )
    return engine.version, figures


def flags(settings: Mapping[str, object]) -> list[str]:
    """Arguments of the Python API as options of the command line. None is left out."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value is not None]


def startup_seconds(job: Job) -> float:
    """From starting `taut run` to its first byte of output."""
    settings = {"device": job.device, "dtype": job.dtype, "threads": job.threads}
    settings |= {"quantize": job.quantize, "kv_cache": job.kv_cache, "max_tokens": 1}
    command = [sys.executable, "-m", "taut", "run", str(job.folder.absolute()), "Why is the sky blue?", "--quiet"]
    command += flags(settings)
    times = []
    for _ in range(min(job.runs, 3)):
        start = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as run:
            if not (run.stdout and run.stdout.read(1)):
                raise taut.Error("`taut run` gave no answer")
            times.append(time.perf_counter() - start)
            run.communicate()
    return statistics.median(times)
