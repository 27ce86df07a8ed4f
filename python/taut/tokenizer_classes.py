"""Transformers' tokenizer classes. Each keeps the BPE model of tokenizer.json, and replaces its other stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from taut._native import Error

Config = Mapping[str, Any]

GENERIC_CLASS_NAMES = ("PreTrainedTokenizer", "TokenizersBackend", "PythonBackend")
"""These use tokenizer.json unchanged."""
QWEN2_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_SPLIT_PATTERN = QWEN2_SPLIT_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
"""Combining marks stay with their letters."""
END_OF_TEXT = "<|endoftext|>"


@dataclass(frozen=True)
class TokenizerClass:
    set_pipeline: Callable[[Tokenizer, Config], None]
    defaults: Config
    """Values for the keys that tokenizer_config.json omits."""
    byte_fallback: bool = False
    emits_unk_token: bool = False
    adds_bos_token: bool | None = None
    """None keeps the post-processor of tokenizer.json."""
    resets_special_token_flags: bool = False


def _set_gpt2_pipeline(tokenizer: Tokenizer, config: Config) -> None:
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()


def _set_gpt_neox_pipeline(tokenizer: Tokenizer, config: Config) -> None:
    _set_gpt2_pipeline(tokenizer, config)
    tokenizer.normalizer = normalizers.NFC()


def _set_qwen_pipeline(split_pattern: str, tokenizer: Tokenizer, config: Config) -> None:
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(split_pattern), "isolated"), byte_level]
    )
    tokenizer.decoder = decoders.ByteLevel()


def _create_sentencepiece_decoder(*, strip_prefix_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1)] if strip_prefix_space else steps)


def _set_llama_pipeline(tokenizer: Tokenizer, config: Config) -> None:
    add_prefix_space = config.get("add_prefix_space") is not False
    scheme = "never" if not add_prefix_space else "always" if config.get("legacy") else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = _create_sentencepiece_decoder(strip_prefix_space=add_prefix_space)


def _set_code_llama_pipeline(tokenizer: Tokenizer, config: Config) -> None:
    _set_llama_pipeline(tokenizer, {**config, "legacy": False})
    tokenizer.decoder = _create_sentencepiece_decoder(strip_prefix_space=True)


def _set_gemma_pipeline(tokenizer: Tokenizer, config: Config) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = _create_sentencepiece_decoder(strip_prefix_space=False)


GPT2_TOKENS = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT, "unk_token": END_OF_TEXT}
QWEN_TOKENS = {"eos_token": END_OF_TEXT, "unk_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
TOKENIZER_CLASSES = {
    "GPT2Tokenizer": TokenizerClass(_set_gpt2_pipeline, GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(
        _set_gpt_neox_pipeline, GPT2_TOKENS | {"pad_token": "<|padding|>"}, adds_bos_token=False
    ),
    "Qwen2Tokenizer": TokenizerClass(
        partial(_set_qwen_pipeline, QWEN2_SPLIT_PATTERN), QWEN_TOKENS, resets_special_token_flags=True
    ),
    "Qwen3_5Tokenizer": TokenizerClass(partial(_set_qwen_pipeline, QWEN3_5_SPLIT_PATTERN), QWEN_TOKENS),
    "LlamaTokenizer": TokenizerClass(_set_llama_pipeline, LLAMA_TOKENS, byte_fallback=True),
    "CodeLlamaTokenizer": TokenizerClass(
        _set_code_llama_pipeline,
        LLAMA_TOKENS | INFILLING_TOKENS,
        byte_fallback=True,
        emits_unk_token=True,
        adds_bos_token=True,
    ),
    "GemmaTokenizer": TokenizerClass(
        _set_gemma_pipeline,
        {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
        byte_fallback=True,
        emits_unk_token=True,
    ),
}
DEFAULT_CLASS_NAMES = {
    **dict.fromkeys(["qwen2", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl"], "Qwen2Tokenizer"),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], "Qwen3_5Tokenizer"),
    **dict.fromkeys(["gemma3", "gemma3_text"], "GemmaTokenizer"),
    **dict.fromkeys(["smolvlm", "mistral", "ministral3", "mistral3", "phi3"], "TokenizersBackend"),
}
"""By model_type."""
MISDECLARED_MODEL_TYPES = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")


def select_tokenizer_class(tokenizer: Tokenizer, config: Config, model_config: Config) -> TokenizerClass | None:
    """The class that AutoTokenizer selects for `tokenizer`, or None if it uses tokenizer.json unchanged."""
    declared_name = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = str(declared_name or "").removesuffix("Fast")
    model_type = model_config.get("model_type")
    default_name = DEFAULT_CLASS_NAMES.get(str(model_type), "")
    # Many checkpoints declare the wrong class. AutoTokenizer corrects these cases, unless they name custom code.
    if not _has_custom_code(config):
        if model_type in MISDECLARED_MODEL_TYPES or default_name in GENERIC_CLASS_NAMES:
            name = default_name
        elif name == "LlamaTokenizer" and _is_byte_level(tokenizer):
            return None
    name = name or default_name
    if name in GENERIC_CLASS_NAMES or not (name or _has_custom_code(config)):
        return None
    if name not in TOKENIZER_CLASSES:
        problem = "is not supported" if name else "is missing, and 'auto_map' names custom code"
        problem += f" (supported: {', '.join(TOKENIZER_CLASSES)})"
    elif not isinstance(tokenizer.model, models.BPE):
        problem = f"needs a BPE model, but tokenizer.json has {type(tokenizer.model).__name__}"
    else:
        return TOKENIZER_CLASSES[name]
    raise Error(
        f"'tokenizer_class' {declared_name or name!r} {problem}; "
        "set it to 'PreTrainedTokenizerFast' to use tokenizer.json unchanged"
    )


def _has_custom_code(config: Config) -> bool:
    auto_map = config.get("auto_map")
    return bool(auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map)


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    stages = (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor, tokenizer.decoder)
    return any(b'"ByteLevel"' in stage.__getstate__() for stage in stages if stage is not None)


def rebuild_tokenizer(stored: Tokenizer, tokenizer_class: TokenizerClass, config: Config, unk_token: str) -> Tokenizer:
    """A tokenizer without added tokens. It takes over the model of `stored`, so the vocabulary is parsed once."""
    model = stored.model
    model.dropout = None
    model.ignore_merges = False
    model.byte_fallback = model.fuse_unk = tokenizer_class.byte_fallback
    model.unk_token = unk_token if tokenizer_class.emits_unk_token else None
    model.continuing_subword_prefix = model.end_of_word_suffix = None
    tokenizer = Tokenizer(model)
    tokenizer_class.set_pipeline(tokenizer, config)
    if tokenizer_class.adds_bos_token is None and stored.post_processor is not None:
        tokenizer.post_processor = stored.post_processor
    return tokenizer
