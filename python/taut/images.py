"""Reads images as people have them, and gives upright 8-bit RGB."""

from __future__ import annotations

import base64
import io
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from taut._native import Error
from taut.files import expand_path

MAX_SOURCE_PIXELS = 80_000_000
"""Of one image, before it is resized."""
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF")
"""Pillow knows more, but starts other programs for some."""
STRIP_PIXELS = 1 << 18

Rgb = NDArray[np.uint8]
Turn = Image.Transpose
TURNS = {
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_270,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_90,
}
"""What each EXIF orientation asks for."""


class Source:
    """An image whose size is known, and whose pixels may not have been decoded yet."""

    def __init__(self, given: object, name: str, files: ExitStack) -> None:
        is_path = isinstance(given, os.PathLike) or (isinstance(given, str) and not _is_url(given))
        self._name = f"the image {str(given)[:200]!r}" if is_path else name
        self._opened = is_path or isinstance(given, str | bytes | bytearray | memoryview)
        self._image: Image.Image | Rgb
        with self._explained():
            if self._opened:
                file = expand_path(given) if is_path else _in_memory(given)  # type: ignore[arg-type]
                self._image = Image.open(file, formats=FORMATS)
                files.callback(self._image.close)
            else:
                self._image = given if isinstance(given, Image.Image) else _from_array(given)
            size = self._image.size if isinstance(self._image, Image.Image) else self._image.shape[1::-1]
            self.width, self.height = size
            if self.width * self.height > MAX_SOURCE_PIXELS:
                raise ValueError(f"it has {self.width} x {self.height} pixels, and the limit is {MAX_SOURCE_PIXELS:,}")

    def take_pixels(self) -> Rgb:
        """[height, width, 3]. Call it once."""
        if not isinstance(self._image, Image.Image):
            with self._explained():
                return np.ascontiguousarray(self._image)
        with self._explained():
            pixels = _upright_rgb(self._image)
        if self._opened:
            self._image.close()  # Frees the decoded copy before the next image's is made.
        return pixels

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnidentifiedImageError:
            raise Error(f"cannot read {self._name}: it is none of {', '.join(FORMATS)}") from None
        except Image.DecompressionBombError as error:
            raise Error(
                f"cannot read {self._name}: it has more pixels than the limit of {MAX_SOURCE_PIXELS:,}"
            ) from error
        except MemoryError as error:
            raise Error(f"out of memory while decoding {self._name}; downscale it first, or free memory") from error
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise Error(f"cannot read {self._name}: {getattr(error, 'strerror', None) or error}") from error


def _is_url(text: str) -> bool:
    return text[:8].lower().startswith(("data:", "http://", "https://"))


def _in_memory(given: Any) -> io.BytesIO:
    if not isinstance(given, str):
        return io.BytesIO(given)
    header, _, content = given.partition(",")
    if not (header[:5].lower() == "data:" and header[-7:].lower() == ";base64"):
        raise ValueError("a URL must have the form data:image/png;base64,...; none is ever fetched")
    try:
        # Some encoders leave the padding out, or use the alphabet for URLs.
        return io.BytesIO(base64.b64decode(content.replace("-", "+").replace("_", "/") + "=="))
    except ValueError as error:
        raise ValueError("its data is not valid base64") from error


def _from_array(given: object) -> Image.Image | Rgb:
    if not hasattr(given, "__array__"):
        raise TypeError(f"it must be a path, a data URL, bytes, a Pillow image or an array, not {type(given).__name__}")
    array = np.asarray(given)
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise TypeError(f"an array must hold uint8 or uint16, not {array.dtype}, whose range is unknown")
    if array.ndim != 2 and (array.ndim != 3 or not 1 <= array.shape[2] <= 4):
        raise ValueError(
            f"an array must be [height, width] or [height, width, 1 to 4 channels], not {list(array.shape)}"
        )
    levels = array if array.itemsize == 1 else (array >> 8).astype(np.uint8)
    if levels.shape[2:] == (3,):
        return levels
    return Image.fromarray(levels[..., 0] if levels.shape[2:] == (1,) else levels)


def _upright_rgb(image: Image.Image) -> Rgb:
    """Converts strip by strip, so that a large photo is held only twice."""
    image.load()  # Pillow turns a TIFF itself, and then drops the tag.
    turn = None
    with suppress(SyntaxError, struct.error):  # Viewers show a photo with damaged EXIF as it is stored.
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    transposed = turn in (Turn.TRANSPOSE, Turn.ROTATE_270, Turn.TRANSVERSE, Turn.ROTATE_90)
    from_the_end = turn in (Turn.ROTATE_180, Turn.FLIP_TOP_BOTTOM, Turn.ROTATE_270, Turn.TRANSVERSE)
    width, height = image.size
    upright = np.empty((width, height, 3) if transposed else (height, width, 3), np.uint8)
    rows = max(STRIP_PIXELS // max(width, 1), 1)
    for top in range(0, height, rows):
        bottom = min(top + rows, height)
        strip = _on_white(image if rows >= height else image.crop((0, top, width, bottom)))
        place = slice(height - bottom, height - top) if from_the_end else slice(top, bottom)
        upright[np.s_[:, place] if transposed else place] = np.asarray(strip if turn is None else strip.transpose(turn))
    return upright


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError(f"its 32-bit or signed levels (mode {image.mode}) have no known range; convert them to 8 bits")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        levels = np.asarray(image)
        opaque = levels != image.info.get("transparency", -1)
        image = Image.fromarray(np.where(opaque, levels >> 8, 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white
