"""Validation that the request bodies of all APIs share. The engine checks the sampling values."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json
from typing_extensions import Self

from taut.options import Options
from taut.serve.errors import ApiError
from taut.serve.generation_request import Function

T = TypeVar("T")
MAX_MESSAGES, MAX_TOOLS = 10_000, 128


def _check_data_url(url: str) -> str:
    if not url.startswith("data:"):
        raise ValueError("must be a data: URL, since the server reads no file and fetches nothing")
    return url


def _normalise_stop(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [text for text in stops if text != ""] if isinstance(stops, list) else stops


def create_text_wrapper(part_type: str) -> Callable[[Any], Any]:
    """A validator that turns a string into a list with one text part."""
    return lambda content: [{"type": part_type, "text": content}] if isinstance(content, str) else content


def decode_arguments(arguments: Any) -> Any:
    """Templates take an object. A call that the server cut or a model miswrote must be valid history all the same."""
    if not isinstance(arguments, str):
        return arguments
    try:
        value = from_json(arguments.strip() or "{}", allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"invalid_json": arguments}


# One error is enough: a long list of errors would cost far more than the list.
ListOf = Annotated[list[T], Field(fail_fast=True)]
AlternativeCount = Annotated[int, Field(ge=0, le=20)]
DataUrl = Annotated[str, AfterValidator(_check_data_url)]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
CallArguments = Annotated[dict[str, Any], BeforeValidator(decode_arguments)]
StopStrings = Annotated[
    ListOf[Annotated[str, Field(max_length=256)]], Field(max_length=16), BeforeValidator(_normalise_stop)
]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TemplateVariables = Annotated[dict[str, bool | int | str], Field(max_length=32)]


class Fields(BaseModel):
    """Null counts as left out. Unknown fields are dropped, since clients send back all that a server once gave them."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class ToolFields(Fields):
    """A tool that the client runs."""

    TYPE: ClassVar[str] = "function"

    @model_validator(mode="before")
    @classmethod
    def _reject_hosted_tool(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") not in (None, cls.TYPE):
            raise ValueError(f"the tool type {given['type']!r} is not supported; only {cls.TYPE!r} tools are")
        return given


class FunctionFields(ToolFields):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def to_function(self) -> Function:
        return Function(self.name, self.description, self.parameters, self.strict)


class RequestBody(Fields):
    """A top-level field that would change the answer is honoured or rejected, never dropped."""

    IGNORED: ClassVar[set[str]] = {"model"}
    DEFAULT_ONLY: ClassVar[dict[str, Any]] = {}
    """Fields that are accepted only with the value that disables their feature."""

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        for name, value in body.items():
            if value is None or name in cls.model_fields or name in cls.IGNORED:
                continue
            if name not in cls.DEFAULT_ONLY:
                raise ApiError(f"the parameter {name!r} is not supported", name[:100], code="unsupported_parameter")
            if value != cls.DEFAULT_ONLY[name]:
                message = f"{name} other than {cls.DEFAULT_ONLY[name]!r} is not supported"
                raise ApiError(message, name, code="unsupported_value")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            # Of a union's alternatives, the one that got furthest is the one that the client meant.
            deepest = max(error.errors(include_input=False), key=lambda entry: len(entry["loc"]))
            location = ".".join(map(str, deepest["loc"]))[:100]
            message = deepest["msg"].removeprefix("Value error, ")
            raise ApiError(f"{location}: {message}", location.partition(".")[0]) from None


class SamplingBody(RequestBody):
    temperature: float | None = None
    top_k: Annotated[int, AfterValidator(lambda top_k: 0 if top_k == -1 else top_k)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False

    def get_sampling_options(self) -> Options:
        return cast(Options, {name: getattr(self, name) for name in SamplingBody.model_fields})


class OpenAiBody(SamplingBody):
    IGNORED: ClassVar[set[str]] = {
        "model",
        "metadata",
        "service_tier",
        "prompt_cache_retention",
        "prompt_cache_options",
    }

    stream: bool = False
    # These only partition the prefix cache, so any JSON value will do.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None

    def get_cache_identity(self) -> list[Any]:
        return [self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt]
