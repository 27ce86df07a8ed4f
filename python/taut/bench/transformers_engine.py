"""Transformers as a peer: generate() as it comes or, for a job with graphs, compiled over a static cache."""

import time
from typing import Any

import torch
import transformers

from taut._native import Error
from taut.bench.jobs import Job


class FirstTokenClock:
    """A streamer. It is given the prompt and then each token, already copied to the host."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class TransformersEngine:
    def __init__(self, job: Job) -> None:
        torch.set_num_threads(job.threads)
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(job.folder, dtype=job.dtype)
        self._model = loaded.to(job.device)
        # Without EOS ids and the checkpoint's sampling settings.
        self._model.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
            pad_token_id=0, cache_implementation="static" if job.graphs else None
        )
        self.version = f"{transformers.__version__} (PyTorch {torch.__version__})"
        self.vocab_size: int = self._model.get_input_embeddings().num_embeddings
        self.weight_bytes: int = sum(parameter.nbytes for parameter in self._model.parameters())

    def request(self, prompt: list[int], count: int, sampling: dict[str, Any]) -> float:
        clock = FirstTokenClock()
        ids = torch.tensor([prompt], device=self._model.device)
        options = {"do_sample": True, **sampling} if sampling["temperature"] else {}
        output = self._model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, streamer=clock, **options
        )
        if output.shape[1] != len(prompt) + count:
            raise Error(f"a timed request gave {output.shape[1] - len(prompt)} tokens instead of {count}")
        return clock.times[2] - clock.times[0]
