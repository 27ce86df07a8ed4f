"""Models that take images, against Transformers."""

import functools
import json
import os

import numpy as np
import PIL
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from tokenizers import Tokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

import taut
from checkpoints import assert_meets, copy_of, edit_json, edit_tensors, expectation_from, relative_error
from taut import _native
from taut.hub import find_checkpoint
from vision_checkpoints import FAMILIES, IMAGE, image_processor, picture, reference_logits, user

PICTURES = [picture(333, 150), picture(97, 611, 1), picture(700, 520, 2)]
CHAT = [
    {"role": "system", "content": "Look."},
    user(PICTURES[0], "and", PICTURES[1], "Which?"),
    {"role": "assistant", "content": "The first."},
    user("Then", PICTURES[2]),
]


@pytest.fixture(autouse=True, scope="module")
def axis_order_of_pillow_13():
    """Earlier releases resize the width first even where the height shrinks much more."""
    plain = Image.Image.resize

    def resize(image, size, *arguments, **options):
        height_first = image.height - size[1] > max(2 * (image.width - size[0]), 0)
        halfway = plain(
            image, (image.width, size[1]) if height_first else (size[0], image.height), *arguments, **options
        )
        return plain(halfway, size, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        if int(PIL.__version__.split(".")[0]) < 13:
            patch.setattr(Image.Image, "resize", resize)
        yield


@functools.cache
def expectation(folder, dtype):
    ids = taut.Model(folder, "cpu").encode(CHAT)
    return expectation_from(functools.partial(reference_logits, folder, ids, PICTURES), dtype)


def assert_matches(model, folder, *images):
    chat = [user(*images, "What?")]
    expected = reference_logits(folder, model.encode(chat), list(images))
    assert relative_error(model.logits(chat), expected) < 1e-4


@pytest.mark.parametrize("chunk", [None, 1, 23], ids=["prefill", "decode", "chunks"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_of_several_images_over_several_turns(seeded_vision, device, family, dtype, chunk):
    wanted = expectation(seeded_vision(family), dtype)
    model = taut.Model(seeded_vision(family), device, dtype, context=len(wanted[0]), prefill_chunk=chunk)
    assert_meets(model.logits(CHAT), wanted)


@pytest.mark.parametrize("family", [*FAMILIES, "smolvlm"])
def test_odd_pictures_and_none(seeded_vision, device, family):
    model = taut.Model(seeded_vision(family), device, "float32", context=2000)
    assert_matches(model, seeded_vision(family), picture(1, 1), picture(639, 31), picture(40, 3000), picture(70, 126))
    assert_matches(model, seeded_vision(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_carries_on_from_an_image_and_into_the_next_turn(seeded_vision, device, family):
    model = taut.Model(seeded_vision(family), device, "float32", context=900)
    ids, images = model.encode([user(PICTURES[0], "What?")]), PICTURES[:1]
    cached = 0
    for later in PICTURES[1:]:
        result = model.generate(ids, images=images, max_tokens=30, ignore_eos=True)
        assert result.timings.cached_tokens == cached
        # An image token that the model happens to draw is an ordinary one, which the reference cannot take.
        tokens = result.tokens[: [*result.tokens, IMAGE].index(IMAGE)]
        assert len(tokens) == 30
        expected = reference_logits(seeded_vision(family), ids + tokens[:-1], images)[len(ids) - 1 :]
        assert (expected.max(1) - expected[np.arange(30), tokens]).max() < 1e-4
        cached = len(ids) + 29
        ids, images = ids + tokens + model.encode([user(later, "And?")]), [*images, later]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cache_tells_images_apart(seeded_vision, device, family):
    def load():
        return taut.Model(seeded_vision(family), device, "float32", context=400)

    def ask(model, image, question="What?"):
        return model.generate([user(image, question)], max_tokens=12, ignore_eos=True, logprobs=0)

    def distance(a, b):
        """Two pictures may well get the same tokens from seeded weights."""
        return max(abs(x.logprob - y.logprob) for x, y in zip(a.logprobs, b.logprobs, strict=True))

    model = load()
    pixels = np.array(picture(224, 112))
    ids = model.encode([user(pixels, "What?")])
    first = ask(model, pixels)
    again = ask(model, pixels.copy())
    assert (again.timings.cached_tokens, again.tokens) == (len(ids) - 1, first.tokens)
    assert ask(model, pixels, "Who?").timings.cached_tokens > len(ids) - ids[::-1].index(IMAGE)
    for other in (picture(224, 112, 1), pixels.reshape(224, 112, 3)):
        ask(model, pixels)
        result = ask(model, other)
        assert result.timings.cached_tokens == ids.index(IMAGE)
        assert distance(result, ask(load(), other)) < 1e-3 < distance(result, first)
    ask(model, pixels)
    pixels[0, 0] ^= 0x80
    assert ask(model, pixels).timings.cached_tokens == ids.index(IMAGE)


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_and_a_fixed_prefix_change_no_answer_about_an_image(seeded_vision, device, family):
    folder, chat = seeded_vision(family), [CHAT[0], user(PICTURES[0], "What?")]
    options = {"max_tokens": 40, "ignore_eos": True, "repetition_penalty": 0.5}
    expected = taut.Model(folder, device, "float32", context=400).generate(chat, **options).tokens
    for draft in ("lookup", folder):
        model = taut.Model(folder, device, "float32", context=400, draft=draft, prefixes=[CHAT[:1]])
        model.generate([user(PICTURES[1])], max_tokens=2)
        result = model.generate(chat, draft_tokens=3, **options)
        assert result.tokens == expected
        assert result.timings.cached_tokens == len("<system:Look.>")
        assert draft != "lookup" or result.timings.accepted_tokens > 0


def test_tile_markers(seeded_vision):
    folder = seeded_vision("idefics3")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for max_pixels, rows, columns in [(None, 2, 3), (70_000, 1, 2), (128 * 128, 0, 0)]:
        markup = get_image_prompt_string(rows, columns, 16, "<fake_token_around_image>", "<image>", "<global-img>")
        model = taut.Model(folder, "cpu", max_pixels=max_pixels)
        assert model.encode("a<image>b", images=[picture(300, 140)]) == tokenizer.encode(f"a{markup}b").ids


@pytest.fixture(scope="module")
def engines(seeded_vision):
    return {family: taut.Model(seeded_vision(family), "cpu")._engine for family in FAMILIES}


@settings(max_examples=400)
@given(st.integers(1, 3000), st.integers(1, 3000))
@example(70, 126)
@example(350, 350)
@example(31, 639)
@example(200, 1)
@example(201, 1)
def test_qwen_sizes(engines, width, height):
    if max(width, height) > 200 * min(width, height):
        with pytest.raises(taut.Error, match="over 200 times"):
            _native.image_layout(engines["qwen2_5_vl"], width, height)
    else:
        layout = _native.image_layout(engines["qwen2_5_vl"], width, height)
        assert (layout.height, layout.width) == smart_resize(height, width, 28, 3136, 150_000)


def test_smolvlm_sizes(engines, seeded_vision):
    processor = image_processor(seeded_vision("idefics3"))
    for width, height in [
        (300, 100),
        (100, 300),
        (384, 129),
        (5, 5),
        *np.random.default_rng(0).integers(9, 600, (30, 2)),
    ]:
        layout = _native.image_layout(engines["idefics3"], width, height)
        tiles = processor(images=[[Image.new("RGB", (width, height))]], return_row_col_info=True)
        assert ([[layout.tile_rows]], [[layout.tile_columns]]) == (tiles["rows"], tiles["cols"]), (width, height)


@pytest.mark.parametrize("max_pixels", [784, 3136, 50_000])
def test_a_strip_fits_the_tower_at_any_limit(seeded_vision, device, max_pixels):
    model = taut.Model(seeded_vision("qwen2_5_vl"), device, max_pixels=max_pixels, context=400)
    for size in [(200, 1), (2, 400), (13, 14), (6000, 30), (2790, 14)]:
        image = model.prepare_image(picture(*size))
        assert (image.layout.height, image.layout.width) == smart_resize(
            *size[::-1], 28, min(3136, max_pixels), max_pixels
        )
        assert len(model.generate([user(image)], max_tokens=1).tokens) == 1


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2_5_vl", {"size": {"shortest_edge": 3136, "longest_edge": 9000}, "resample": 2, "image_std": 0.5}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 90_000, "longest_edge": 99_000}, "do_normalize": False}),
        ("idefics3", {"do_image_splitting": False, "image_mean": [0.1, 0.2, 0.7], "rescale_factor": 0.01}),
        ("idefics3", {"size": {"longest_edge": 300}}),
        ("idefics3", {"size": {"longest_edge": 100}}),
    ],
)
def test_processor_settings(seeded_vision, tmp_path, family, changes):
    folder = copy_of(seeded_vision(family), tmp_path)
    edit_json(folder / "preprocessor_config.json", remove=["min_pixels", "max_pixels"], **changes)
    assert_matches(taut.Model(folder, "cpu", "float32"), folder, PICTURES[0])


def test_which_pixel_limit_wins(seeded_vision, tmp_path):
    folder = copy_of(seeded_vision("qwen2_5_vl"), tmp_path)

    def side(**options):
        return _native.image_layout(taut.Model(folder, "cpu", **options)._engine, 4000, 4000).width

    edit_json(folder / "preprocessor_config.json", max_pixels=281**2, size={"longest_edge": 141**2})
    assert side() == 280
    edit_json(folder / "processor_config.json", image_processor={"max_pixels": 12_845_056})
    assert (side(), side(max_pixels=1401**2)) == (980, 1400)


@pytest.mark.parametrize("nested", [False, True])
def test_both_layouts_of_a_qwen_checkpoint(seeded_vision, tmp_path, nested):
    def rename(tensors):
        for name in list(tensors):
            flat = name.replace("model.visual.", "visual.").replace("model.language_model.", "model.")
            inner = "model." + flat.replace("model.", "language_model.")
            tensors[inner if nested else flat] = tensors.pop(name)

    folder = copy_of(seeded_vision("qwen2_5_vl"), tmp_path)
    edit_tensors(folder, rename)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    if nested:
        edit_json(folder / "config.json", tie_word_embeddings=False, text_config=text | {"tie_word_embeddings": True})
    else:
        rope = {"rope_theta": 1e4, "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
        text = {key: value for key, value in text.items() if key not in ("model_type", "rope_parameters")}
        edit_json(folder / "config.json", remove=["text_config"], **text | rope)
    assert_meets(taut.Model(folder, "cpu", "float32").logits(CHAT), expectation(seeded_vision("qwen2_5_vl"), "float32"))


def test_qwen_has_defaults_of_its_own(seeded_vision, tmp_path):
    folder = copy_of(seeded_vision("qwen2_5_vl"), tmp_path)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    del text["rope_parameters"]["rope_theta"], text["rms_norm_eps"]
    edit_json(folder / "config.json", text_config=text)
    assert_matches(taut.Model(folder, "cpu", "float32"), folder, PICTURES[0])


@pytest.mark.parametrize(
    ("family", "block", "changes", "cause"),
    [
        ("qwen2_5_vl", "vision_config", {"hidden_act": "quick_gelu"}, "quick_gelu"),
        ("qwen2_5_vl", "vision_config", {"depth": 2}, "blocks.2.* does not account"),
        ("qwen2_5_vl", "vision_config", {"depth": 4}, "lacks the tensor .*blocks.3"),
        ("qwen2_5_vl", "vision_config", {"out_hidden_size": 64}, "out_hidden_size"),
        ("qwen2_5_vl", "vision_config", {"window_size": 14}, "window_size"),
        ("qwen2_5_vl", "vision_config", {"num_heads": 3}, "num_heads"),
        ("qwen2_5_vl", "text_config", {"rope_parameters": {"mrope_section": [4, 6, 7]}}, "add up to 16"),
        ("qwen2_5_vl", "text_config", {"vocab_size": 200}, "embed_tokens|image_token_id"),
        ("idefics3", "text_config", {"model_type": "mistral"}, "text model 'mistral'"),
        ("idefics3", "vision_config", {"image_size": 112}, "scale_factor"),
    ],
)
def test_configs_that_are_refused(seeded_vision, tmp_path, family, block, changes, cause):
    path = copy_of(seeded_vision(family), tmp_path) / "config.json"
    edit_json(path, **{block: json.loads(path.read_text())[block] | changes})
    with pytest.raises(taut.Error, match=cause):
        taut.Model(path.parent, "cpu")


def test_a_tower_that_overflows_is_named_and_text_still_works(seeded_vision, device, tmp_path):
    def inflate(tensors):
        next(tensor for name, tensor in tensors.items() if name.endswith("merger.mlp.2.weight")).mul_(1e7)

    folder = copy_of(seeded_vision("qwen2_5_vl"), tmp_path)
    edit_tensors(folder, inflate)
    model = taut.Model(folder, device, "float16", context=400)
    expected = model.logits([user("What?")])
    for _ in range(2):
        with pytest.raises(taut.Error, match=r"its vision tower .* not finite: float16"):
            model.generate([user(PICTURES[0], "What?")])
    np.testing.assert_array_equal(model.logits([user("What?")]), expected)


def test_the_tower_counts_as_weights_and_is_never_quantised(seeded_vision, device):
    def weight_bytes(**options):
        return taut.Model(seeded_vision("qwen2_5_vl"), device, context=64, **options).weight_bytes

    tower = weight_bytes() - weight_bytes(max_pixels=0)
    assert tower > 2 * 160 * (1176 + 3 * 940 + 4 * 640)
    assert weight_bytes(quantize="int4") - weight_bytes(quantize="int4", max_pixels=0) == tower


def test_a_real_answer(device):
    if os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("real weights need the Hub")
    folder = find_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct")
    image = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).ellipse((200, 30, 440, 270), "red")
    chat = [user(image, "What colour is the circle?")]
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(image_processor(folder), tokenizer, 64, template)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    assert taut.Model(folder, device).encode(chat) == processor(text=text, images=[image])["input_ids"][0]

    model = taut.Model(folder, device, "float32", max_pixels=512 * 512)
    inputs = processor(text=text, images=[image], size={"longest_edge": 512}, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)(
            **inputs
        ).logits
    assert relative_error(model.logits(chat), expected[0].numpy()) < 1e-4
    result = model.generate(chat, max_tokens=20)
    assert "red" in result.text.lower()
    assert result.finish_reason == "stop"
    follow_up = model.generate([*chat, {"role": "assistant", "content": result.text}, user("Sure?")], max_tokens=1)
    assert follow_up.timings.cached_tokens == result.timings.prompt_tokens + len(result.tokens) - 1
