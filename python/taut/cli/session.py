"""A loaded model with the options of `taut run`, which writes answers and their timings."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import taut
from taut.cli import terminal
from taut.cli.loading import load_model
from taut.messages import Message
from taut.model import Prompt

SAMPLING_OPTIONS = {
    "max_tokens": (int, "most tokens in an answer"),
    "temperature": (float, "0 is greedy"),
    "top_k": (int, "sample among this many tokens; 0 for all"),
    "top_p": (float, "sample among the tokens that make up this probability"),
    "min_p": (float, "drop tokens below this share of the best one's probability"),
    "repetition_penalty": (float, "1 for none"),
    "seed": (int, "makes sampling repeatable"),
    "draft_tokens": (int, "with --draft, the tokens in each draft; by default as many as pay"),
}


class Session:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self.max_tokens: int | None = arguments.max_tokens
        self.system_messages: list[Message] = (
            [{"role": "system", "content": arguments.system}] if arguments.system else []
        )
        start = time.perf_counter()
        self.model = load_model(arguments)
        self._load_seconds: float | None = time.perf_counter() - start
        self.was_interrupted = False
        self.initial_images = [self.load_image(path) for path in arguments.image]

    def load_image(self, path: str | Path) -> taut.Image:
        return self.model.prepare_image(Path(path))

    def create_question(self, text: str, images: Sequence[taut.Image]) -> Message:
        image_parts = [{"type": "image", "image": image} for image in images]
        return {"role": "user", "content": [*image_parts, {"type": "text", "text": text}]}

    def write_answer(self, prompt: Prompt, images: Sequence[taut.Image]) -> str:
        """Streams the answer to stdout and returns it. A prompt of messages must already contain `images`."""
        options = {name: getattr(self._arguments, name) for name in [*SAMPLING_OPTIONS, "stop", "ignore_eos"]}
        if images and isinstance(prompt, str):
            options["images"] = images
        with self.model.stream(prompt, **options) as stream:
            try:
                for piece in stream:
                    terminal.write_answer(piece)
            except KeyboardInterrupt:
                self.was_interrupted = True
        terminal.write_answer("\n")
        if not self._arguments.quiet:
            terminal.note(self._format_summary(stream.result, images))
        return stream.result.text

    def _format_summary(self, result: taut.Result, images: Sequence[taut.Image]) -> str:
        model, timings = self.model, result.timings
        parts = [f"{model.device} ({model.kernels}), {model.quantize or model.dtype}"]
        if self._load_seconds is not None:
            parts.append(f"load {self._load_seconds:.2f} s")
            self._load_seconds = None
        parts += [f"image {image.layout.width} x {image.layout.height}" for image in images]
        parts.append(
            f"prompt {timings.prompt_tokens} tokens ({timings.cached_tokens} cached) "
            f"in {timings.prefill_seconds * 1e3:.0f} ms"
        )
        parts.append(f"answer {timings.new_tokens} tokens at {timings.tokens_per_second:.1f} tokens/s")
        if timings.drafted_tokens:
            parts.append(f"{timings.accepted_tokens} of {timings.drafted_tokens} drafted tokens accepted")
        if result.finish_reason == "length":
            full = timings.prompt_tokens + timings.new_tokens == model.context
            parts.append("the context is full" if full else "token limit reached")
        return f"[{'; '.join(parts)}]"
