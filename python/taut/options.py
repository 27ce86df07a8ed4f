"""Checks the types of what callers pass. The engine checks the values."""

import operator
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from taut._native import Error, GenerateOptions

INT32_MAX = 2**31 - 1
TokenMask = Callable[[int | None], object]


class CommonOptions(TypedDict, total=False):
    """A sampling option that is left out, or is None, takes the checkpoint's value."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None
    draft_tokens: int | None
    request_id: int | None
    cache_salt: str | None
    images: Sequence[Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    template_variables: Mapping[str, Any] | None


class Options(CommonOptions, total=False):
    token_mask: TokenMask | None


class BatchOptions(CommonOptions, total=False):
    token_mask: Sequence[TokenMask | None] | None
    """One for each prompt."""


def whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise Error(f"{name} must be a whole number, not {value!r}") from None


def count(name: str, value: object) -> int | None:
    return None if value is None else max(-INT32_MAX, min(whole_number(name, value), INT32_MAX))


def real_number(name: str, value: Any) -> float | None:
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise Error(f"{name} must be a number, not {value!r}") from None


def choice(name: str, value: object, *allowed: str) -> str | None:
    if value is None or (isinstance(value, str) and value in allowed):
        return value
    raise Error(f"{name} must be {', '.join(map(repr, allowed))} or None, not {value!r}")


def native_options(options: Options, stop_tokens: list[int]) -> GenerateOptions:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
    native = GenerateOptions()
    for name in ("max_tokens", "top_k", "logprobs", "prompt_logprobs", "draft_tokens", "request_id"):
        setattr(native, name, count(name, options.get(name)))
    for name in ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"):
        setattr(native, name, real_number(name, options.get(name)))
    if (logit_bias := options.get("logit_bias")) is not None:
        native.logit_bias = _convert_logit_bias(logit_bias)
    if (seed := options.get("seed")) is not None:
        native.seed = whole_number("seed", seed) % 2**64
    native.stop_tokens = stop_tokens
    native.ignore_eos = bool(options.get("ignore_eos"))
    if (salt := options.get("cache_salt")) is not None:
        if not isinstance(salt, str):
            raise Error(f"cache_salt must be a string, got {type(salt).__name__}")
        native.set_cache_salt(salt.encode(errors="surrogatepass"))
    return native


def _convert_logit_bias(logit_bias: object) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping):
        raise Error(f"logit_bias must be a dictionary from token ids to numbers, got {type(logit_bias).__name__}")
    tokens = token_ids(logit_bias.keys(), "the keys of logit_bias")
    biases = (real_number("a value of logit_bias", bias) or 0.0 for bias in logit_bias.values())
    return dict(zip(tokens, biases, strict=True))


def set_token_mask(native: GenerateOptions, token_mask: object, is_stopped: Callable[[int], bool] | None) -> None:
    """`is_stopped` receives each token. Once it returns true, the answer is complete and `token_mask` is not called."""
    if not callable(token_mask):
        raise Error(f"token_mask must be a function of the last token, not {type(token_mask).__name__}")

    def compute_mask(last: int | None) -> bytes | None:
        if is_stopped and last is not None and is_stopped(last):
            return None
        return _mask_bytes(token_mask(last))

    native.set_token_mask(compute_mask)


def split_token_masks(token_masks: object, prompt_count: int) -> Sequence[TokenMask | None]:
    """A mask gets only the last token, so one function could not tell the requests of a batch apart."""
    if token_masks is None:
        return [None] * prompt_count
    if not isinstance(token_masks, list | tuple):
        raise Error(
            "token_mask of generate_batch must be a list with a function or None for each prompt, "
            f"got {type(token_masks).__name__}; repeat a function in that list only if it keeps no state"
        )
    if len(token_masks) != prompt_count:
        raise Error(f"token_mask must have one entry for each of the {prompt_count} prompts, got {len(token_masks)}")
    return token_masks


def _mask_bytes(mask: Any) -> bytes | None:
    if mask is None or isinstance(mask, bytes):
        return mask
    try:
        view = memoryview(mask)
    except TypeError:
        raise Error(f"token_mask must return a bitmask or None, not {type(mask).__name__}") from None
    if view.format[-1] not in "BbIi":
        raise Error(f"token_mask must return a bit for each token, in bytes or 32-bit integers, not {view.format!r}")
    return view.tobytes()


def stop_strings(stop: object) -> list[str]:
    if stop is None:
        return []
    stops: list[Any] = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise Error(f"stop must be a string or a list of strings, none of them empty, not {stop!r}")
    return stops


def token_ids(ids: Iterable[Any], name: str) -> Sequence[int]:
    try:
        return array("i", ids)
    except OverflowError:
        largest = next((token for token in ids if abs(token) > INT32_MAX), "beyond 32 bits")
        raise Error(f"token id {largest} is outside the vocabulary") from None
    except TypeError as error:
        raise Error(f"{name} must be a flat list of integers: {error}") from None
