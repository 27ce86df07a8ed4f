"""Writes the fuzzer's checkpoints, and a first input for each of their files, into the working directory."""

import json
import shutil
from pathlib import Path

from checkpoints import LLAMA3_ROPE, WINDOW, YARN_ROPE, edit_json, read_safetensors, seeded_model, shape
from packers import pack
from vision_checkpoints import FAMILIES, write_vision_checkpoint

ROOT = Path("checkpoints")
YARN = YARN_ROPE | {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1, "attention_factor": 1.0}
TEXT_MODELS = {
    "llama": shape("llama", 16, 24, 2, 1, 40, attention_bias=True, mlp_bias=True, rope_parameters=LLAMA3_ROPE),
    "qwen2": shape("qwen2", 32, 64, 2, 1, 40, tie_word_embeddings=True, sliding_window=2, **WINDOW),
    "qwen3": shape("qwen3", 16, 24, 2, 1, 40, head_dim=8, rope_parameters=YARN),
}
PACKINGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False, "format": "gptq"},
    "gptq8": {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": True, "checkpoint_format": "gptq_v2"},
}
SAMPLING = {"max_new_tokens": 4, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
PROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "rescale_factor": 1 / 255, "resample": 3}
PROCESSOR |= dict.fromkeys(["do_resize", "do_rescale", "do_normalize", "do_image_splitting"], True)
ENGINE = {
    "model_name": "Qwen2.5",
    "task": "llm",
    "prefill_model_path": "../qwen2",
    "decode_model_path": "../awq",
    "runtime": {"device": "cpu", "device_id": 0, "use_cuda_graph": True, "num_threads": 1},
    "kvcache": {
        "dtype": "fp16",
        "attention_type": "gqa",
        "requests": [{"request_id": 0, "prefix_token_ids": [1, 2], "max_tokens": 32}],
    },
    "sampling": SAMPLING | {"seed": 1, "stop_token_ids": [3]},
    "speculative": {"enabled": True, "algorithm": "draft", "draft_model": {"path": "../llama"}},
    "compact_vocab": {"enabled": False},
}


def write_checkpoints():
    for name, settings in TEXT_MODELS.items():
        seeded_model(settings).bfloat16().save_pretrained(
            ROOT / name, max_shard_size="6KB" if name == "qwen3" else "1GB"
        )
    for name, packing in PACKINGS.items():
        pack(shutil.copytree(ROOT / "qwen2", ROOT / name), shutil.copytree(ROOT / "qwen2", ROOT / "plain"), packing)
        shutil.rmtree(ROOT / "plain")
    for family in FAMILIES:
        write_vision_checkpoint(ROOT / family, family)
        edit_json(ROOT / family / "preprocessor_config.json", **PROCESSOR)
        for unread in ("tokenizer.json", "chat_template.json"):
            (ROOT / family / unread).unlink()
    edit_json(ROOT / "llama/generation_config.json", do_sample=True, eos_token_id=[4, 5], **SAMPLING)
    edit_json(ROOT / "qwen2/engine.json", **ENGINE)


def write_inputs():
    Path("corpus").mkdir(exist_ok=True)
    for path in ROOT.glob("*/*"):
        content = read_safetensors(path)[0] if path.suffix == ".safetensors" else json.loads(path.read_text())
        Path("corpus", "-".join(path.parts)).write_text(f"{path}\n{json.dumps(content, separators=(',', ':'))}")
    whole = ROOT / "llama/model.safetensors"
    Path("corpus/whole-file").write_bytes(f"{whole}\n".encode() + whole.read_bytes())


if __name__ == "__main__":
    shutil.rmtree(ROOT, ignore_errors=True)
    write_checkpoints()
    write_inputs()
