"""A byte-level tokenizer, and models that recite a given list of tokens."""

import itertools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from checkpoints import edit_json, seeded_model, shape

BOS, EOS, TURN, MERGED = 256, 257, 258, 259
SPARE = 290
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def byte_tokenizer():
    """Id n is byte n. MERGED is '?' and a newline, and BOS is added to raw text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|bos|>", "<|eos|>", "<|turn|>"])
    tokenizer.add_tokens(["?\n"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    return tokenizer


def write_byte_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json", bos_token="<|bos|>", eos_token={"content": "<|eos|>"}, chat_template=TEMPLATE
    )


def write_reciter(folder, *scripts):
    """A model that follows each token of a script with the next. No token may come twice, except as the last."""
    steps = [step for script in scripts for step in itertools.pairwise(script)]
    assert len(dict(steps)) == len(steps)
    model = seeded_model(shape("llama", 304, 8, 4, 1, 304, num_hidden_layers=1))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.model.norm.weight.fill_(1)
        model.model.embed_tokens.weight.copy_(torch.eye(304))
        for token, following in steps:
            model.lm_head.weight[following, token] = 1
    model.save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder
