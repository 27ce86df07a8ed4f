"""Times a question about an image beside Transformers, on a Qwen2.5-VL with seeded weights, and a fixed prefix.

The first token is timed from a decoded image and token ids, so resizing and the vision tower count. Every run has
another image and other tokens, so that no cache helps.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel as Tower

import taut
from taut.bench.seeded import seeded_checkpoint
from taut.bench.shapes import SHAPES
from taut.bench.timing import timed
from taut.files import read_json
from taut.hub import INDEX

TOWERS: dict[str, dict[str, Any]] = {
    "qwen2.5-3b": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16},
    "tiny": {"depth": 2, "hidden_size": 160, "intermediate_size": 100, "num_heads": 2, "fullatt_block_indexes": [1]},
}
IMAGE = 0
"""The seeded tokenizer's "!"."""
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '!' }}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}assistant:"
)
TEXT_BEFORE, TEXT_AFTER = 15, 17
WARM_UP = 3
random = np.random.default_rng(0)


def add_tower(text_folder: Path, sizes: dict[str, Any], folder: Path) -> Path:
    """Makes a vision model in `folder`, with links to the text model's weights."""
    text = read_json(text_folder / "config.json")
    pairs = text["head_dim"] // 2
    text["rope_scaling"] = {"type": "mrope", "mrope_section": [pairs // 4, pairs * 3 // 8, pairs * 3 // 8]}
    sizes = sizes | {"out_hidden_size": text["hidden_size"]}
    with torch.device("meta"):
        shapes = Tower(transformers.Qwen2_5_VLConfig(vision_config=sizes).vision_config).state_dict()
    noise = 0.02 * torch.randn(2 * max(map(torch.numel, shapes.values())), generator=torch.manual_seed(0))
    tensors = {}
    for name, like in shapes.items():
        run = noise[random.integers(len(noise) // 2) :][: like.numel()].view(like.shape)
        tensors[f"visual.{name}"] = (1 + run if "norm" in name or "ln_q" in name else run).bfloat16()

    folder.mkdir()
    save_file(tensors, folder / "tower.safetensors", {"format": "pt"})
    index = read_json(text_folder / INDEX)
    for file in {*index["weight_map"].values(), "tokenizer.json", "tokenizer_config.json"}:
        (folder / file).symlink_to((text_folder / file).resolve())
    index["weight_map"] |= dict.fromkeys(tensors, "tower.safetensors")
    config = text | {"model_type": "qwen2_5_vl", "vision_config": sizes, "image_token_id": IMAGE}
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 1003520}
    for name, content in {INDEX: index, "config.json": config, "preprocessor_config.json": processor}.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def words(count: int) -> list[int]:
    return [*map(int, random.integers(1, 2000, count))]


def question(side: int) -> tuple[list[int], Image.Image]:
    ids = [*words(TEXT_BEFORE), *[IMAGE] * round(side / 28) ** 2, *words(TEXT_AFTER)]
    return ids, Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8))


def median_ms(runs: int, request: Callable[..., object], make_arguments: Callable[[], tuple[Any, ...]]) -> float:
    times = [timed(request, *make_arguments())[1] for _ in range(WARM_UP + runs)]
    return statistics.median(times[WARM_UP:])


class Peer:
    def __init__(self, folder: Path, device: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="bfloat16").to(device)
        with_torchvision = transformers.utils.is_torchvision_available()
        kind = transformers.Qwen2VLImageProcessor if with_torchvision else transformers.Qwen2VLImageProcessorPil
        self.processor = kind.from_pretrained(folder)

    def answer(self, ids: list[int], image: Image.Image) -> Any:
        tokens = torch.tensor([ids])
        inputs = self.processor(images=[image], return_tensors="pt")
        inputs.update(input_ids=tokens, attention_mask=torch.ones_like(tokens))
        inputs.update(mm_token_type_ids=(tokens == IMAGE).int())
        output = self.model.generate(
            **inputs.to(self.model.device), max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        )
        output.sequences[0, -1].item()  # Waits for the device.
        return output


def time_first_token(model: taut.Model, folder: Path, arguments: argparse.Namespace) -> None:
    def ask() -> tuple[list[int], Image.Image]:
        return question(arguments.side)

    ids, image = ask()
    runs = arguments.runs
    own = median_ms(runs, lambda ids, image: model.generate(ids, images=[image], max_tokens=1), ask)
    resize = median_ms(runs, lambda _, image: model.prepare_image(image), ask)
    text = median_ms(runs, lambda ids: model.generate(ids, max_tokens=1), lambda: (words(len(ids)),))
    print(f"first token, {len(ids)} in the prompt: {own:.2f} ms ({resize:.2f} to resize; {text:.2f} for as much text)")
    if arguments.no_peer:
        return
    peer = Peer(folder, model.device)
    theirs = median_ms(runs, peer.answer, ask)
    expected = peer.answer(ids, image).logits[0][0].cpu().numpy()
    difference = np.linalg.norm(model.logits(ids, [image])[-1] - expected) / np.linalg.norm(expected)
    print(
        f"Transformers {transformers.__version__} with {type(peer.processor).__name__}: {theirs:.2f} ms, "
        f"{theirs / own:.2f} times as long; its logits differ by {difference:.4f}"
    )


def time_decode(model: taut.Model, text_model: taut.Model, arguments: argparse.Namespace) -> None:
    options: dict[str, Any] = {"max_tokens": arguments.new, "ignore_eos": True}
    rates = []
    for _ in range(1 + min(arguments.runs, 5)):
        ids, image = question(arguments.side)
        results = model.generate(ids, images=[image], **options), text_model.generate(words(len(ids)), **options)
        rates.append([result.timings.tokens_per_second for result in results])
    own, plain = 1e3 / np.median(rates[1:], axis=0)
    print(f"decode: {own:.3f} ms a token after an image, {plain:.3f} in the text model ({own / plain - 1:+.1%})")


def time_prefix(model: taut.Model, prefix: list[int], runs: int) -> None:
    def first_token(start: Callable[[], list[int]]) -> float:
        def after_another_request() -> tuple[list[int]]:
            model.generate(words(8), max_tokens=1)
            return (start() + words(32),)

        return median_ms(runs, lambda ids: model.generate(ids, max_tokens=1), after_another_request)

    fixed, cold, alone = first_token(lambda: prefix), first_token(lambda: words(len(prefix))), first_token(list)
    print(
        f"first token after {len(prefix)} + 32 tokens: {fixed:.2f} ms with a fixed prefix, {cold:.2f} without; "
        f"{alone:.2f} for the 32 alone"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=TOWERS, nargs="?", default="qwen2.5-3b")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--side", type=int, default=448, help="of the image, in pixels")
    parser.add_argument("--prefix", type=int, default=1024, help="tokens in the fixed prefix")
    parser.add_argument("--new", type=int, default=64, help="tokens to decode")
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--no-peer", action="store_true", help="leaves Transformers out")
    parser.add_argument("--checkpoints", type=Path, help="keeps the seeded text model in this folder")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        text_folder = seeded_checkpoint(
            SHAPES[arguments.shape], Path(arguments.checkpoints or scratch, arguments.shape)
        )
        folder = add_tower(text_folder, TOWERS[arguments.shape], Path(scratch, "vision"))
        prefix, context = words(arguments.prefix), arguments.prefix + 2048
        model = taut.Model(folder, arguments.device, context=context)
        text_model = taut.Model(text_folder, arguments.device, context=context, prefixes=[prefix])
        print(model, model.kernels)
        time_decode(model, text_model, arguments)
        time_prefix(text_model, prefix, arguments.runs)
        time_first_token(model, folder, arguments)


if __name__ == "__main__":
    main()
