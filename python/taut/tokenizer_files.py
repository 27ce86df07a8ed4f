"""Builds from a checkpoint's tokenizer files the tokenizer that Transformers' AutoTokenizer builds."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, models, processors

from taut._native import Error
from taut.files import read_json, read_text
from taut.tokenizer_classes import Config, rebuild_tokenizer, select_tokenizer_class

STANDARD_TOKEN_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
BOOLEAN_KEYS = ("add_prefix_space", "legacy", "split_special_tokens", "sanitize_control_tokens")
FORCED_CLEAN_UP_KEY = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


@dataclass(frozen=True)
class LoadedTokenizer:
    tokenizer: Tokenizer
    named_tokens: dict[str, str]
    """The text of bos_token, eos_token and the like, by key."""
    eos_id: int | None
    """None if no file gives eos_token an id."""


def load_tokenizer(directory: Path, config: Config, model_config: Config) -> LoadedTokenizer:
    """`config` is the content of tokenizer_config.json, and `model_config` that of config.json."""
    config_path = directory / "tokenizer_config.json"
    tokenizer = _parse_tokenizer_json(directory / "tokenizer.json")
    with _prefix_errors(config_path):
        _check_config(config, tokenizer)
        tokenizer_class = select_tokenizer_class(tokenizer, config, model_config)
    defaults = tokenizer_class.defaults if tokenizer_class else {}
    named_tokens, extra_tokens = _read_special_tokens(directory, {**defaults, **config})
    named_texts = {key: token.content for key, token in named_tokens.items()}
    added_path, added_tokens = _read_added_tokens(directory, config, tokenizer, named_texts, extra_tokens)

    if tokenizer_class:
        tokenizer = rebuild_tokenizer(tokenizer, tokenizer_class, config, named_texts.get("unk_token", ""))
    with _prefix_errors(added_path):
        _add_tokens_at_ids(tokenizer, added_tokens, set(named_texts.values()))
    eos_id = tokenizer.token_to_id(named_texts["eos_token"]) if "eos_token" in named_texts else None
    for token in named_tokens.values():
        token.special = True
    special_tokens = [*named_tokens.values(), *extra_tokens]
    _add_missing_tokens(tokenizer, special_tokens)

    if tokenizer_class and tokenizer_class.resets_special_token_flags:
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in special_tokens])
    if tokenizer_class and tokenizer_class.adds_bos_token and (bos := named_texts.get("bos_token")):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["bos", "$A"], special_tokens=[{"id": "bos", "ids": [tokenizer.token_to_id(bos)], "tokens": [bos]}]
        )
    return LoadedTokenizer(tokenizer, named_texts, eos_id)


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _parse_tokenizer_json(path: Path) -> Tokenizer:
    source = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # The library raises plain Exception.
        version = re.search(r'"version"\s*:\s*"([^"]*)"', source)
        if version and version[1] != "1.0":
            raise Error(
                f"{path} has format version {version[1]!r}, but the tokenizers package reads only version '1.0'; "
                "use a copy of the tokenizer that was saved in that version"
            ) from error
        raise Error(f"{path} is not a valid tokenizer: {error}") from error
    # Some files carry these settings over from training, and would truncate prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _check_config(config: Config, tokenizer: Tokenizer) -> None:
    for key in BOOLEAN_KEYS:
        if not isinstance(config.get(key), bool | None):
            raise Error(f"'{key}' must be true, false or null, got {config[key]!r}")
    for key in ("fast_tokenizer_files", "init_inputs"):
        if config.get(key):
            raise Error(f"'{key}' is not supported, got {config[key]!r}; remove it to use tokenizer.json")
    # Transformers skips the clean-up for a BPE model, unless it is forced.
    is_bpe = isinstance(tokenizer.model, models.BPE)
    if config.get("clean_up_tokenization_spaces") and (config.get(FORCED_CLEAN_UP_KEY) or not is_bpe):
        raise Error("'clean_up_tokenization_spaces' is not supported; set it to false to keep the generated spaces")


def _parse_token(key: str, value: object, *, force_special: bool = False) -> AddedToken:
    if isinstance(value, str):
        return AddedToken(value, special=True)
    if isinstance(value, dict) and isinstance(value.get("content"), str):
        flags = {flag: value[flag] for flag in TOKEN_FLAGS if flag in value}
        if all(isinstance(flag, bool) for flag in flags.values()):
            return AddedToken(value["content"], **flags | ({"special": True} if force_special else {}))
    raise Error(f"'{key}' must be a string, or an object with a string 'content' and boolean flags, got {value!r}")


def _parse_named_tokens(config: Config, *, force_special: bool = False) -> dict[str, AddedToken | None]:
    """None stands for a standard token that is explicitly unset."""
    values = {key: config[key] for key in STANDARD_TOKEN_KEYS if key in config}
    # Flags such as add_bos_token have the same suffix.
    values |= {key: value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)}
    if isinstance(config.get("extra_special_tokens"), dict):
        values |= config["extra_special_tokens"]
    return {
        key: None if value is None else _parse_token(key, value, force_special=force_special)
        for key, value in values.items()
    }


def _parse_token_list(config: Config, key: str, *, force_special: bool = False) -> list[AddedToken]:
    values = config.get(key) or []
    if key == "extra_special_tokens" and isinstance(values, dict):
        return []
    if not isinstance(values, list):
        raise Error(f"'{key}' must be a list of tokens, got {values!r}")
    return [_parse_token(key, value, force_special=force_special) for value in values]


def _read_special_tokens(directory: Path, config: Config) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """The named and the unnamed special tokens, in the order in which new ones get their ids."""
    with _prefix_errors(directory / "tokenizer_config.json"):
        named = dict.fromkeys(STANDARD_TOKEN_KEYS) | _parse_named_tokens(config)
        extra = _parse_token_list(config, "extra_special_tokens") or _parse_token_list(
            config, "additional_special_tokens"
        )
    if "added_tokens_decoder" not in config:  # That key supersedes the legacy files.
        path = directory / "special_tokens_map.json"
        token_map = read_json(path)
        with _prefix_errors(path):
            named |= _parse_named_tokens(token_map, force_special=True)
            extra += _parse_token_list(token_map, "extra_special_tokens", force_special=True)
            if not extra and "additional_special_tokens" not in config:
                extra = _parse_token_list(token_map, "additional_special_tokens", force_special=True)
    return {key: token for key, token in named.items() if token is not None}, extra


def _read_added_tokens(
    directory: Path, config: Config, stored: Tokenizer, named_texts: dict[str, str], extra_tokens: list[AddedToken]
) -> tuple[Path, dict[int, AddedToken]]:
    """The file that lists the added tokens, and the tokens by id."""
    if "added_tokens_decoder" in config:
        path, entries = directory / "tokenizer_config.json", config["added_tokens_decoder"]
        with _prefix_errors(path):
            if not isinstance(entries, dict) or not all(map(str.isdecimal, entries)):
                raise Error("'added_tokens_decoder' must be an object whose keys are token ids")
            return path, {int(key): _parse_token(f"added_tokens_decoder.{key}", entries[key]) for key in entries}
    path = directory / "added_tokens.json"
    special_texts = {*map(named_texts.get, STANDARD_TOKEN_KEYS), *(token.content for token in extra_tokens)}
    tokens: dict[int, AddedToken] = {}
    for text, token_id in read_json(path).items():
        if not isinstance(token_id, int):
            raise Error(f"{path}: the id of {text!r} must be an integer, got {token_id!r}")
        tokens[token_id] = AddedToken(text, normalized=text not in special_texts, special=text in special_texts)
    return path, tokens | stored.get_added_tokens_decoder()


def _add_tokens_at_ids(tokenizer: Tokenizer, tokens: dict[int, AddedToken], named_texts: set[str]) -> None:
    """A known token keeps its id and takes the new flags. The library gives any other token the next free id."""
    tokens = dict(sorted(tokens.items()))
    new_ids = [token_id for token_id, token in tokens.items() if tokenizer.token_to_id(token.content) is None]
    for token in tokens.values():
        if token.content in named_texts:
            token.special = True
    tokenizer.add_tokens(list(tokens.values()))
    for token_id in new_ids:
        # Transformers accepts this, and the model then reads another token's embedding.
        if (actual_id := tokenizer.token_to_id(tokens[token_id].content)) != token_id:
            raise Error(
                f"the added token {tokens[token_id].content!r} is listed with id {token_id}, but the next free id is "
                f"{actual_id}; list the same added tokens as tokenizer.json, with consecutive ids"
            )


def _add_missing_tokens(tokenizer: Tokenizer, tokens: list[AddedToken]) -> None:
    existing = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in tokens if token.content not in existing])
