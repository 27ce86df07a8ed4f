"""The Python face of a loaded model."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from taut import _native
from taut._native import Error, Image
from taut.encoded_prompt import EncodedPrompt
from taut.hub import find_checkpoint, find_source
from taut.image_prompt import RecentImages, expand_placeholders, prepare_images
from taut.messages import Message, normalise_messages
from taut.options import (
    BatchOptions,
    Options,
    choice,
    count,
    native_options,
    set_token_mask,
    split_token_masks,
    stop_strings,
    token_ids,
)
from taut.output.processor import OutputProcessor
from taut.results import Result
from taut.stream import Stream

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

    from taut.image_prompt import ImageLike
    from taut.text import PromptEncoder

Source = str | os.PathLike[str]
Prompt = str | Sequence[int] | Sequence[Message]
LONGEST_PREFIX = 32768
"""The largest default context."""


def _load_prompt_encoder(directory: Path) -> PromptEncoder | None:
    if not (directory / "tokenizer.json").exists():
        return None
    from taut.text import PromptEncoder

    return PromptEncoder(directory)


def _start_loading_encoder(pool: ThreadPoolExecutor, directory: Path) -> Callable[[], PromptEncoder | None]:
    """Returns a function that waits for the encoder."""
    try:
        return pool.submit(_load_prompt_encoder, directory).result
    except RuntimeError:  # A pool accepts no work once the main thread has ended.
        encoder = _load_prompt_encoder(directory)
        return lambda: encoder


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


class Model:
    """A language model on one device. Any thread may call it; concurrent requests run as one batch.

    Args:
        source: A name on the Hugging Face Hub, a checkpoint directory or an EdgeFM engine.json.
        device: "auto", "cpu", "cuda" or "cuda:N".
        dtype: "auto" (the checkpoint's), "bfloat16", "float16" or "float32".
        quantize: "int8" or "int4", for weights that the checkpoint stores in floating point.
        context: Most tokens in a prompt and its answer together.
        max_sequences: Most requests that run at once, up to 256. Further ones wait in the order of arrival.
        cache_tokens: Tokens in the KV cache that all requests share; at least `context`.
        kv_cache: "int8" quantises the KV cache.
        prefill_source: A copy of the model whose layers compute prompts, at its own precision.
        draft: "lookup", or a smaller model with the same tokenizer, for speculative decoding.
        vocabulary: The only ids that may be generated.
        prefixes: Starts of prompts, which are computed at once and kept whatever other requests come.
        max_pixels: Larger images are scaled down to this. 0 leaves the vision tower out.
        threads: CPU threads.
        prefill_chunk: Most prompt tokens in one pass.
        graphs: Whether a GPU replays the decode step as a graph.
        progress: Called with the bytes loaded so far and their total.
    """

    def __init__(
        self,
        source: Source,
        device: str = "auto",
        dtype: str = "auto",
        quantize: str | None = None,
        context: int | None = None,
        *,
        max_sequences: int | None = None,
        cache_tokens: int | None = None,
        kv_cache: str | None = None,
        prefill_source: Source | None = None,
        draft: Source | None = None,
        vocabulary: Iterable[int] | None = None,
        prefixes: Sequence[Prompt] | None = None,
        max_pixels: int | None = None,
        threads: int | None = None,
        prefill_chunk: int | None = None,
        graphs: bool = True,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        options = _native.LoadOptions()
        options.device, options.graphs = str(device), bool(graphs)
        if dtype != "auto":
            options.set_dtype(str(dtype).removeprefix("torch."))
        options.quantize = _native.Quantization[choice("quantize", quantize, "int8", "int4") or "none"]
        options.int8_cache = bool(choice("kv_cache", kv_cache, "int8"))
        sizes = {"context": context, "prefill_chunk": prefill_chunk, "threads": threads, "max_pixels": max_pixels}
        sizes |= {"max_sequences": max_sequences, "cache_tokens": cache_tokens}
        for name, size in sizes.items():
            setattr(options, name, count(name, size))
        if vocabulary is not None:
            options.vocabulary = token_ids(vocabulary, "the vocabulary")
        path = find_source(source)
        folders = _native.checkpoint_folders(path)
        self.folder = folder = next((folder for folder in folders if (folder / "tokenizer.json").exists()), folders[0])
        if draft == "lookup":
            options.draft_by_lookup = True
        elif draft is not None:
            options.draft_checkpoint = find_checkpoint(draft)
        if prefill_source is not None:
            options.prefill_checkpoint = find_checkpoint(prefill_source)

        with ThreadPoolExecutor(1) as pool:
            wait_for_encoder = _start_loading_encoder(pool, folder)
            if prefixes is not None:
                self._front = wait_for_encoder()
                options.prefixes = self._encode_prefixes(prefixes, options.context or LONGEST_PREFIX)
            self._engine = _native.Model.load(path, options, progress or (lambda done, total: None))
        self._front = wait_for_encoder()
        self._recent_images = RecentImages()
        self._describe(self._engine.info)
        if options.vocabulary and self.eos_tokens and set(self.eos_tokens).isdisjoint(options.vocabulary):
            warnings.warn(
                f"the vocabulary has none of the EOS ids {self.eos_tokens}, so answers run to max_tokens",
                RuntimeWarning,
                stacklevel=2,
            )
        self._pass_on_warnings()

    def _describe(self, info: _native.ModelInfo) -> None:
        self.architecture, self.dtype = info.architecture, info.dtype
        self.device, self.kernels = info.device, info.kernels
        self.quantize = None if info.quantization == _native.Quantization.none else info.quantization.name
        self.kv_cache = "int8" if info.int8_cache else None
        self.vocab_size, self.context = info.vocab_size, info.context
        self.max_sequences, self.cache_tokens = info.max_sequences, info.cache_tokens
        self.image_token = info.image_token
        self.takes_images = info.image_token is not None
        self.weight_bytes, self.cache_bytes = info.weight_bytes, info.cache_bytes
        self.eos_tokens: list[int] = sorted({*info.eos_tokens, *(self._front.eos_tokens if self._front else [])})
        self.stop_strings: list[str] = info.stop_strings

    def __repr__(self) -> str:
        return (
            f"<taut.Model {self.architecture}, {self.quantize or self.dtype} on {self.device}, context {self.context}>"
        )

    @property
    def has_chat_template(self) -> bool:
        return self._front is not None and bool(self._front.templates)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Answers a prompt: raw text, token ids, or messages for the chat template.

        The options are max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty,
        frequency_penalty, logit_bias, seed, stop, ignore_eos, logprobs, prompt_logprobs, token_mask, draft_tokens,
        request_id, cache_salt, and for messages, tools and template_variables.
        Messages hold their own images; other prompts take `images`. Requests share cached tokens only if their
        cache_salt is equal.
        """
        if self._get_stop_strings(options):
            with self.stream(prompt, **options) as stream:
                for _ in stream:
                    pass
            return stream.result
        ids, native, answer = self._prepare(prompt, options)
        result = self._engine.generate(ids, native, _on_main_thread())
        self._pass_on_warnings()
        return answer.complete(result)

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[BatchOptions]) -> list[Result]:
        """Answers the prompts concurrently, each as generate would, and returns their results in order.

        Each option applies to every prompt, except token_mask, which is a list with a function or None for each.
        All prompts are validated before any runs. If one request fails, the others are cancelled and its error is
        raised.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise Error(f"prompts must be a list of prompts, got {type(prompts).__name__}; put a single one in a list")
        if is_chat(prompts := list(prompts)):
            raise Error("prompts must be a list of prompts, got a list of messages; put a single chat in a list")
        token_masks = split_token_masks(options.get("token_mask"), len(prompts))
        shared = cast(Options, {**options, "token_mask": None})
        # An error in these belongs to no one prompt.
        native_options(shared, self.eos_tokens)
        shared["stop"] = self._get_stop_strings(shared)
        if (images := shared.get("images")) is not None:
            shared["images"] = self._recent_images.prepare(self._engine, images, shared.get("cache_salt") or "")

        requests, answers = [], []
        for index, (prompt, token_mask) in enumerate(zip(prompts, token_masks, strict=True)):
            try:
                ids, native, answer = self._prepare(prompt, {**shared, "token_mask": token_mask})
                self._engine.check(ids, native)
            except Error as error:
                raise type(error)(f"prompts[{index}]: {error}") from error.__cause__
            requests.append((ids, native, answer.add_until_stopped if answer.has_stop_strings else None))
            answers.append(answer)
        results = self._engine.generate_batch(requests, _on_main_thread())
        self._pass_on_warnings()
        return [answer.complete(result) for answer, result in zip(answers, results, strict=True)]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Starts the same request as generate, and returns an iterator over its text."""
        return self._start(*self._prepare(prompt, options))

    def _start(self, ids: Sequence[int], native: _native.GenerateOptions, answer: OutputProcessor) -> Stream:
        tokens = _native.Stream(self._engine, ids, native)
        return Stream(tokens, answer, len(ids), bool(self._front), native.logprobs is not None, self._pass_on_warnings)

    def logits(self, prompt: Prompt, images: Sequence[ImageLike] | None = None) -> NDArray[np.float32]:
        """The logits after each token of the prompt, as [positions, vocabulary]."""
        return self._engine.logits(*self._encode_with_images(prompt, {"images": images}), _on_main_thread())

    def encode(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        """The token ids that generate would run for these arguments."""
        return list(self._encode_with_images(prompt, options)[0])

    def get_stats(self) -> _native.EngineStats:
        """The engine's current request counts and KV cache usage."""
        return self._engine.get_stats()

    def prepare_image(self, image: ImageLike) -> Image:
        """Decodes and resizes an image once, for any number of prompts. Its `layout` has the new size."""
        return prepare_images(self._engine, [image])[0]

    def _encode_prefixes(self, prefixes: object, context: int) -> list[Sequence[int]]:
        if not isinstance(prefixes, list | tuple) or is_chat(prefixes):
            raise Error("prefixes must be a list of prompts; put a single one in a list")
        unanswered: Options = {"template_variables": {"add_generation_prompt": False}}
        encoded = []
        for prefix in prefixes:
            ids, images = self._encode(prefix, unanswered if is_chat(prefix) else {}, context)
            if images:
                raise Error("a fixed prefix cannot hold an image")
            if self._front:
                self._front.keep_last_chat()
            encoded.append(ids)
        return encoded

    def _encode_with_images(
        self, prompt: Any, options: Options, context: int | None = None
    ) -> tuple[Sequence[int], list[Image]]:
        ids, sources = self._encode(prompt, options, context or self.context)
        if (given := options.get("images")) is not None and sources:
            raise Error("give images either in the messages or as `images`")
        if given is None and not sources:
            return ids, []
        images = self._recent_images.prepare(self._engine, sources or given, options.get("cache_salt") or "")
        if self._front and self.image_token is not None and (isinstance(prompt, str) or is_chat(prompt)):
            ids = token_ids(expand_placeholders(ids, images, self.image_token, self._front), "the prompt")
        return ids, images

    def _encode(self, prompt: Any, options: Options, context: int) -> tuple[Sequence[int], list[object]]:
        """The ids, and the images of messages, each of which has one token so far."""
        variables = {"tools": options.get("tools"), **(options.get("template_variables") or {})}
        images: list[object] = []
        if is_chat(prompt):
            front = self._require_front("messages")
            messages, images = normalise_messages(prompt)
            if images and not front.knows_images:
                raise Error("the model takes no images")
            ids = front.encode_chat(messages, variables, context, options.get("cache_salt") or "")
        elif options.get("tools") or options.get("template_variables"):
            raise Error("tools and template_variables need a prompt of messages")
        elif isinstance(prompt, str):
            ids = self._require_front("a text prompt").encode(prompt, context) if prompt else []
        else:
            ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
            if not isinstance(ids, list | tuple | range):
                raise Error(
                    f"a prompt is a string, a list of token ids or a list of messages, not {type(ids).__name__}"
                )
        return token_ids(ids, "a prompt of token ids"), images

    def _encode_prompt(self, prompt: Any, options: Options, context: int | None = None) -> EncodedPrompt:
        ids, images = self._encode_with_images(prompt, options, context)
        if not (self._front and is_chat(prompt)):
            return EncodedPrompt(ids, images, is_chat=False)
        return EncodedPrompt(ids, images, True, self._front.get_output_syntax(ids, options.get("tools")))

    def _prepare(
        self, prompt: Prompt | EncodedPrompt, options: Options
    ) -> tuple[Sequence[int], _native.GenerateOptions, OutputProcessor]:
        native = native_options(options, self.eos_tokens)
        native.caller_matches_stop_strings = True
        stops = self._get_stop_strings(options)
        if stops:
            self._require_front("stop strings" if options.get("stop") else "the stop_strings of its generation config")
        encoded = prompt if isinstance(prompt, EncodedPrompt) else self._encode_prompt(prompt, options)
        native.images, native.cache_boundaries = encoded.images, encoded.cache_boundaries
        end_tokens = [] if native.ignore_eos else self.eos_tokens
        create_processor = functools.partial(OutputProcessor, self._front, encoded, stops, end_tokens)
        if (token_mask := options.get("token_mask")) is not None:
            # The engine runs ahead of the reader, so the mask's thread matches the stop strings on its own.
            set_token_mask(native, token_mask, create_processor().add_until_stopped if stops else None)
        return encoded.ids, native, create_processor()

    def _get_stop_strings(self, options: Options) -> list[str]:
        if (stop := options.get("stop")) is not None:
            return stop_strings(stop)
        return [] if options.get("ignore_eos") else self.stop_strings

    def _require_front(self, purpose: str) -> PromptEncoder:
        if self._front is None:
            raise Error(f"the checkpoint has no tokenizer.json, which is needed for {purpose}; give token ids")
        return self._front

    def _pass_on_warnings(self) -> None:
        for message in self._engine.take_warnings():
            warnings.warn(message, RuntimeWarning, stacklevel=3)
