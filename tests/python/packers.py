"""Packs a checkpoint's layers as AWQ and GPTQ do."""

import numpy as np
import torch

from checkpoints import edit_json, edit_tensors

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(values, bits, order=None):
    """Packs along the last axis, lowest bits first."""
    count = 32 // bits
    fields = values.astype(np.uint32).reshape(*values.shape[:-1], -1, count)[..., order or slice(None)]
    return np.bitwise_or.reduce(fields << np.arange(0, 32, bits, dtype=np.uint32), axis=-1).view(np.int32)


def round_to_groups(weight, bits, group_size, symmetric, random):
    """Codes [input, output], zero points and scales [group, output], and each input's group."""
    inputs, outputs = weight.T.shape
    group_of = np.arange(inputs) // (group_size if group_size > 0 else inputs)
    shape, middle = (group_of[-1] + 1, outputs), 2 ** (bits - 1)
    scales = (weight.std() * random.uniform(2, 4, shape) / middle).astype(np.float16)
    zeros = np.full(shape, middle) if symmetric else random.binomial(15, 0.5, shape).clip(1)
    codes = (np.round(weight.T / scales[group_of]) + zeros[group_of]).clip(0, 2**bits - 1).astype(int)
    return codes, zeros, scales, group_of


def pack(folder, plain_folder, config, skip=(), lowest_zero=False):
    """Packs `folder` as the quantization_config says, and gives its copy `plain_folder` the dequantised weights."""
    bits, awq = config["bits"], config["quant_method"] == "awq"
    stored_less_one = not awq and config.get("checkpoint_format", config.get("format", "gptq")) == "gptq"
    random = np.random.default_rng(0)
    plain = {}

    def replace(tensors):
        endings = ("_proj.weight", "lm_head.weight") if config.get("lm_head") else "_proj.weight"
        for name in [name for name in tensors if name.endswith(endings) and not any(part in name for part in skip)]:
            weight = tensors.pop(name).float().numpy()
            symmetric = config.get("sym", not awq)
            codes, zeros, scales, group_of = round_to_groups(weight, bits, config["group_size"], symmetric, random)
            if lowest_zero:
                zeros[0, 3] = 0
            plain[name] = torch.tensor(((codes - zeros[group_of]) * scales[group_of].astype(np.float32)).T).float()
            if awq:
                stored = {"qweight": words(codes, 4, AWQ_ORDER), "qzeros": words(zeros, 4, AWQ_ORDER)}
            else:
                stored = {"qweight": words(codes.T, bits).T, "qzeros": words((zeros - stored_less_one) % 2**bits, bits)}
                stored["g_idx"] = group_of.astype(np.int32)
            for suffix, values in (stored | {"scales": scales}).items():
                tensors[name.replace("weight", suffix)] = torch.tensor(np.ascontiguousarray(values))

    edit_tensors(folder, replace)
    edit_json(folder / "config.json", quantization_config=config)
    edit_tensors(plain_folder, lambda tensors: tensors.update({name: plain[name].contiguous() for name in plain}))
