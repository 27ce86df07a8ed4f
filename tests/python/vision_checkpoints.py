"""Seeded checkpoints of models that take images, with Transformers as the reference."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from checkpoints import REFERENCE_DEVICE, edit_json, seeded_model, shape
from scripted import byte_tokenizer

MARKERS = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
SPECIAL = ["<image>", "<start>", "<end>", "<fake_token_around_image>", "<global-img>", *MARKERS]
IMAGE, START, END, BORDER = range(260, 264)
FAMILIES = ["qwen2_5_vl", "idefics3"]

QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
QWEN_TOWER = {"depth": 3, "hidden_size": 160, "num_heads": 2, "intermediate_size": 100, "fullatt_block_indexes": [1]}
SMOLVLM = {
    "text_config": shape("llama", 72, 100, 3, 1, 300, head_dim=24),
    "vision_config": {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 100, "num_hidden_layers": 2}
    | {"image_size": 128, "patch_size": 16},
    "scale_factor": 2,
    "pad_token_id": 0,
}
SHAPES = {
    "qwen2_5_vl": {
        "text_config": shape("qwen2_5_vl_text", 96, 136, 3, 1, 300, rope_parameters=QWEN_ROPE),
        "vision_config": QWEN_TOWER | {"out_hidden_size": 96},
        "tie_word_embeddings": True,
    },
    "idefics3": SMOLVLM,
    "smolvlm": SMOLVLM,
}
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:TEXT{% for part in m.content if part is mapping %}"
    "{{ part.text if part.type == 'text' else 'PICTURE' }}{% endfor %}<|eos|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def write_vision_checkpoint(folder, family):
    settings = {"model_type": family, "image_token_id": IMAGE, **SHAPES[family]}
    seeded_model(settings, kind=transformers.AutoModelForImageTextToText).bfloat16().save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    if family == "qwen2_5_vl":
        template = TEMPLATE.replace("TEXT", "{{ m.content if m.content is string }}")
        template = template.replace("PICTURE", "<start><image><end>")
        edit_json(folder / "preprocessor_config.json", min_pixels=3136, max_pixels=150_000)
    else:
        template = TEMPLATE.replace("TEXT", "").replace("PICTURE", "<image>")
        edit_json(folder / "preprocessor_config.json", size={"longest_edge": 384}, max_image_size={"longest_edge": 128})
    edit_json(folder / "chat_template.json", chat_template=template)
    return folder


def picture(width, height, seed=0):
    """Blocks with sharp edges, which make a filter overshoot, under some noise."""
    random = np.random.default_rng(seed)
    blocks = random.integers(-60, 316, (height // 9 + 1, width // 13 + 1, 3)).repeat(9, 0).repeat(13, 1)
    levels = blocks[:height, :width] + random.integers(-20, 20, (height, width, 3))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


def image_processor(folder):
    qwen = transformers.AutoConfig.from_pretrained(folder).model_type == "qwen2_5_vl"
    return (Qwen2VLImageProcessorPil if qwen else Idefics3ImageProcessorPil).from_pretrained(folder)


def reference_logits(folder, ids, images, dtype="float32"):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, dtype))
    inputs = {"input_ids": torch.tensor([ids])}
    if images:
        inputs |= image_processor(folder)(images=[images], return_tensors="pt")
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
    # By default a GPU convolves float32 with 10 bits of mantissa.
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = model.to(REFERENCE_DEVICE)(
            **{name: value.to(REFERENCE_DEVICE) for name, value in inputs.items()}
        ).logits
    return logits[0].float().cpu().numpy()
