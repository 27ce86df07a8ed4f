"""Prepares a prompt's images, and gives each its tokens."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

from taut import _native
from taut._native import ContextOverflow, Error, Image, ImageLayout
from taut.recent_cache import RecentCache

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

    from taut.text import PromptEncoder


class Array(Protocol):
    def __array__(self) -> Any: ...


if TYPE_CHECKING:
    ImageLike = str | os.PathLike[str] | bytes | PillowImage | Array | Image


IMAGE_CACHE_BYTES = 16 << 20
ImageKey = tuple[str, bytes | str]
"""The cache salt and the encoded image."""


class RecentImages:
    """Keeps the images that recent prompts held as data, since a chat sends them again in every turn."""

    def __init__(self) -> None:
        self._prepared: RecentCache[ImageKey, Image] = RecentCache(
            IMAGE_CACHE_BYTES, lambda key, image: len(key[1]) + 3 * image.layout.width * image.layout.height
        )

    def prepare(self, engine: _native.Model, given: object, cache_salt: str) -> list[Image]:
        if not isinstance(given, list | tuple):
            raise Error("images must be a list; put a single one in a list")
        keys = [(cache_salt, image) if _is_content(image) else None for image in given]
        sources = [(key and self._prepared.get(key)) or image for key, image in zip(keys, given, strict=True)]
        images = prepare_images(engine, sources)
        self._prepared.update({key: image for key, image in zip(keys, images, strict=True) if key is not None})
        return images


def _is_content(image: object) -> bool:
    return isinstance(image, bytes) or (isinstance(image, str) and image.startswith("data:"))


def prepare_images(engine: _native.Model, given: Sequence[object]) -> list[Image]:
    """Decodes nothing until all the images are known to fit the context."""
    from taut.images import Source

    context = engine.info.context
    tokens = 0
    sources: list[Image | Source] = []
    with ExitStack() as files:
        for number, image in enumerate(given, 1):
            source = image if isinstance(image, Image) else Source(image, f"image {number}", files)
            sources.append(source)
            layout = (
                source.layout
                if isinstance(source, Image)
                else _native.image_layout(engine, source.width, source.height)
            )
            tokens += layout.tokens
            if tokens > context:
                raise ContextOverflow(
                    f"the images take at least {tokens} tokens, but the context holds {context}; "
                    "give fewer, or load the model with a smaller max_pixels or a larger context"
                )
        return [s if isinstance(s, Image) else _native.prepare_image(engine, s.take_pixels()) for s in sources]


def expand_placeholders(ids: Sequence[int], images: Sequence[Image], token: int, front: PromptEncoder) -> list[int]:
    """Replaces each image token of a text by the tokens of the next image."""
    if (found := ids.count(token)) != len(images):
        raise Error(
            f"the prompt's text must hold {front.tokenizer.id_to_token(token)} once for each image, "
            f"so {len(images)} times and not {found}"
        )
    expanded: list[int] = []
    start = 0
    for image in images:
        place = ids.index(token, start)
        layout = image.layout
        expanded += ids[start:place]
        for marker in _tile_markers(layout, token, front) if front.tiles_images else [token]:
            expanded += [marker] * (layout.tile_tokens if marker == token else 1)
        start = place + 1
    return [*expanded, *ids[start:]]


def _tile_markers(layout: ImageLayout, token: int, front: PromptEncoder) -> list[int]:
    """What SmolVLM reads for an image, with one image token for each tile."""
    border, tile = "<fake_token_around_image>", front.tokenizer.id_to_token(token)
    lines = [
        "".join(f"{border}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(layout.tile_columns))
        for row in range(layout.tile_rows)
    ]
    whole = f"{border}<global-img>{tile}{border}"
    return front.encode_markup("\n".join([*lines, "", whole]) if lines else whole)
