"""Pictures as people have them give the pixels of a clean one, and bad ones an error that names the cause."""

import base64
import io
import struct
import zlib
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFilter, ImageOps

import taut
from taut import images
from vision_checkpoints import data_url, encoded, picture, user

CLEAN = picture(90, 61)
GREY = CLEAN.convert("L")


@pytest.fixture(scope="module")
def model(seeded_vision):
    return taut.Model(seeded_vision("qwen2_5_vl"), "cpu", "float32", context=400)


@pytest.fixture(autouse=True)
def several_strips(monkeypatch):
    monkeypatch.setattr(images, "STRIP_PIXELS", 1000)


def read(given):
    with ExitStack() as files:
        return images.Source(given, "the image", files).take_pixels()


def showing(image):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "?"}]}]


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def test_every_way_to_give_an_image(model, tmp_path):
    path = tmp_path / "föto 1.jpg"  # A PNG, whatever its name says.
    path.write_bytes(encoded(CLEAN))
    expected = model.logits(showing(CLEAN))
    pixels = np.array(CLEAN)
    blue_first = np.ascontiguousarray(pixels[..., ::-1])
    forms = [path, str(path), path.read_bytes(), data_url(CLEAN), model.prepare_image(CLEAN)]
    for form in [*forms, pixels, blue_first[..., ::-1], pixels.astype(np.uint16) * 257, torch.from_numpy(pixels)]:
        np.testing.assert_array_equal(model.logits(showing(form)), expected)
    unpadded = "data:;base64," + base64.urlsafe_b64encode(path.read_bytes()).decode().rstrip("=")
    for url in [{"url": data_url(CLEAN), "detail": "auto"}, data_url(CLEAN), unpadded]:
        content = [{"type": "image_url", "image_url": url}, {"type": "text", "text": "?"}]
        np.testing.assert_array_equal(model.logits([{"role": "user", "content": content}]), expected)


def test_a_later_turn_decodes_only_new_data_and_every_file(model, tmp_path, monkeypatch):
    path, old, new = tmp_path / "frame.png", data_url(picture(60, 60, 1)), data_url(picture(70, 60, 2))
    CLEAN.save(path)
    model.encode([*showing(old), *showing(str(path))])
    picture(80, 60, 3).save(path)
    widths, decode = [], images._upright_rgb
    monkeypatch.setattr(images, "_upright_rgb", lambda image: widths.append(image.width) or decode(image))
    actual = model.logits([*showing(old), *showing(str(path)), *showing(new)])
    assert widths == [80, 70]
    pictures = [picture(60, 60, 1), picture(80, 60, 3), picture(70, 60, 2)]
    np.testing.assert_array_equal(actual, model.logits([showing(image)[0] for image in pictures]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation(kind, orientation):
    file = encoded(CLEAN, kind, exif=oriented(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert expected.size == ((61, 90) if 5 <= orientation <= 8 else (90, 61))
    np.testing.assert_array_equal(read(file), expected)
    np.testing.assert_array_equal(read(Image.open(io.BytesIO(file))), expected)


@pytest.mark.parametrize("exif", [b"not a TIFF header", b"MM\0*\0"])
def test_damaged_exif_loses_no_photo(exif):
    file = encoded(CLEAN, "PNG", exif=b"Exif\0\0" + exif)
    np.testing.assert_array_equal(read(file), CLEAN)


@pytest.mark.parametrize(
    ("image", "kind", "options"),
    [
        (CLEAN, "WEBP", {"lossless": True}),
        (CLEAN, "BMP", {}),
        (CLEAN, "GIF", {"save_all": True, "append_images": [picture(90, 61, 1)]}),
        (CLEAN, "MPO", {"save_all": True, "append_images": [GREY]}),
        (CLEAN, "JPEG", {"progressive": True}),
        (CLEAN.quantize(50), "PNG", {}),
        (CLEAN.convert("1"), "PNG", {}),
        (GREY, "JPEG", {}),
    ],
)
def test_formats(image, kind, options):
    file = encoded(image, kind, **options)
    np.testing.assert_array_equal(read(file), Image.open(io.BytesIO(file)).convert("RGB"))


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_keeps_its_colours(kind):
    smooth = CLEAN.filter(ImageFilter.GaussianBlur(3))
    options = {"quality": 100} if kind == "JPEG" else {}
    assert np.abs(read(encoded(smooth.convert("CMYK"), kind, **options)) - np.int16(smooth)).max() <= 2


def test_sixteen_bits_of_grey():
    file = encoded(Image.fromarray(np.uint16(GREY) * 257))
    np.testing.assert_array_equal(read(file), GREY.convert("RGB"))


@pytest.mark.parametrize("opaque", [CLEAN, GREY], ids=["colour", "grey"])
def test_alpha_is_blended_onto_white(opaque):
    alpha = picture(90, 61, 1).getchannel(0)
    image = opaque.copy()
    image.putalpha(alpha)
    share = np.array(alpha)[..., None] / 255
    expected = share * np.array(opaque.convert("RGB")) + (1 - share) * 255
    for form in (encoded(image), image, np.array(image)):
        assert np.abs(read(form) - expected).max() <= 1


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_transparent_palette_entry_is_white(kind):
    image = CLEAN.quantize(8)
    expected = np.where(np.array(image)[..., None] == 3, 255, image.convert("RGB"))
    np.testing.assert_array_equal(read(encoded(image, kind, transparency=3)), expected)


def test_a_phone_photo_of_48_megapixels(model, monkeypatch):
    monkeypatch.undo()
    photo = Image.new("RGB", (8000, 6000), "red")
    photo.paste("blue", (0, 0, 4000, 6000))
    file = encoded(photo, "JPEG", exif=oriented(6))
    pixels = read(file)
    assert pixels.shape == (8000, 6000, 3)
    assert (pixels[3900, 0].argmax(), pixels[4100, -1].argmax()) == (2, 0)
    layout = model.prepare_image(pixels).layout
    assert (layout.width, layout.height) == (308, 420)


def png_that_claims(width, height):
    file = encoded(GREY)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("absent.png", "'absent.png': No such file"),
        ("https://localhost/cat.png", "none is ever fetched"),
        ("data:image/png;base64,é", "not valid base64"),
        (b"", "none of JPEG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "none of JPEG"),
        (encoded(CLEAN, "JPEG")[:1500], "truncated"),
        (png_that_claims(10_000, 10_000), "limit is 80,000,000"),
        (png_that_claims(60_000, 60_000), "limit of 80,000,000"),
        (png_that_claims(70_000, 400), "between 1 and 65535"),
        (np.zeros((0, 5, 3), np.uint8), "between 1 and 65535"),
        (np.zeros((3, 50, 50), np.uint8), r"not \[3, 50, 50\]"),
        (np.zeros((50, 50, 3)), "not float64"),
        (Image.new("F", (50, 50)), "mode F"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images(model, image, cause):
    with pytest.raises(taut.Error, match=cause):
        model.generate(showing(image))


def test_bad_prompts(model, text_folder):
    for prompt, given_images, cause in [
        ([user(CLEAN)], [CLEAN], "either in the messages or as"),
        ("<image>", CLEAN, "must be a list"),
        ("<image><image>.", [CLEAN], "1 times and not 2"),
        ([1, 2], [CLEAN], "the images take 6 tokens"),
        ([user(*[png_that_claims(900, 900)] * 3)], None, "at least 507 tokens, but the context holds 400"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}], None, "data URL"),
    ]:
        with pytest.raises(taut.Error, match=cause) as caught:
            model.generate(prompt, images=given_images)
        assert (caught.type is taut.ContextOverflow) == ("context holds" in cause)
    with pytest.raises(taut.Error, match="takes no images"):
        taut.Model(text_folder, "cpu").generate([user(CLEAN)])


def test_a_user_cannot_write_the_image_token(model):
    assert model.encode([user(CLEAN, "<image>")]).count(model.image_token) == 6


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150)
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP"]), st.integers(0, 200), st.integers(0, 255))
def test_a_damaged_file_is_read_or_refused(model, kind, place, byte):
    file = bytearray(encoded(CLEAN, kind, exif=oriented(6)))
    file[place] = byte
    try:
        assert model.prepare_image(file).layout.tokens > 0
    except taut.Error as error:
        assert "image" in str(error)
