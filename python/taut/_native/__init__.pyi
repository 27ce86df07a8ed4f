from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

class Error(Exception): ...
class ContextOverflow(Error): ...

class Quantization(Enum):
    none = 0
    int8 = 1
    int4 = 2

class ImageLayout:
    width: int
    height: int
    tile_rows: int
    tile_columns: int
    tile_tokens: int
    tokens: int

class Image:
    layout: ImageLayout

class LoadOptions:
    device: str
    context: int | None
    prefill_chunk: int | None
    threads: int | None
    graphs: bool
    quantize: Quantization
    int8_cache: bool
    prefill_checkpoint: Path
    vocabulary: Sequence[int] | None
    max_pixels: int | None
    prefixes: Sequence[Sequence[int]]
    draft_by_lookup: bool
    draft_checkpoint: Path
    def set_dtype(self, name: str, /) -> None: ...

class GenerateOptions:
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    images: list[Image]
    stop_tokens: list[int]
    ignore_eos: bool
    logprobs: int | None
    draft_tokens: int | None
    request_id: int | None
    def set_token_mask(self, function: Callable[[int | None], bytes | None], /) -> None: ...

class Result:
    tokens: list[int]
    finish_reason: Literal["stop", "length", "cancelled"]
    timings: tuple[int, int, int, float, float, int, int]
    logprobs: list[tuple[int, float, list[tuple[int, float]]]]

class ModelInfo:
    architecture: str
    device: str
    kernels: str
    dtype: str
    quantization: Quantization
    int8_cache: bool
    vocab_size: int
    context: int
    eos_tokens: list[int]
    image_token: int | None
    weight_bytes: int
    cache_bytes: int

class Model:
    info: ModelInfo
    @staticmethod
    def load(source: Path, options: LoadOptions, on_progress: Callable[[int, int], object], /) -> Model: ...
    def take_warnings(self) -> list[str]: ...
    def logits(self, prompt: Sequence[int], images: list[Image], main_thread: bool, /) -> NDArray[np.float32]: ...
    def check(self, prompt: Sequence[int], options: GenerateOptions, /) -> None: ...
    def generate(self, prompt: Sequence[int], options: GenerateOptions, main_thread: bool, /) -> Result: ...

class Stream:
    def __init__(self, model: Model, prompt: Sequence[int], options: GenerateOptions, /) -> None: ...
    def next(self) -> int | None: ...
    def ready(self) -> bool: ...
    def descriptor(self) -> int: ...
    def logprobs(self) -> tuple[int, float, list[tuple[int, float]]]: ...
    def cancel(self) -> None: ...
    def finish(self) -> Result: ...

def checkpoint_folders(source: Path, /) -> list[Path]: ...
def image_layout(model: Model, width: int, height: int, /) -> ImageLayout: ...
def prepare_image(model: Model, pixels: NDArray[np.uint8], /) -> Image: ...
def check_config(folder: Path, /) -> None: ...
