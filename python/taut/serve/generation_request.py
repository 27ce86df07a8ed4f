"""The one internal request that every API is translated to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from taut.model import Prompt
from taut.options import Options
from taut.serve.errors import ApiError


@dataclass(frozen=True)
class Function:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def to_tool(self) -> dict[str, Any]:
        """The form that chat templates expect."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


@dataclass(frozen=True)
class ToolUse:
    functions: Sequence[Function] = ()
    """Listed in the prompt."""
    allowed_names: Sequence[str] | None = None
    """Restricts calls to these functions."""
    is_required: bool = False
    is_parallel: bool = True

    def get_callable_functions(self) -> list[Function]:
        by_name = {function.name: function for function in self.functions}
        names = list(by_name) if self.allowed_names is None else self.allowed_names
        if not by_name.keys() >= set(names) or (self.is_required and not names):
            raise ApiError("tool_choice asks for a tool that is not in 'tools'", "tool_choice")
        return [by_name[name] for name in dict.fromkeys(names)]


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Sequence[Prompt]
    options: Options
    """Those that are None take the server's defaults."""
    choices_per_prompt: int = 1
    tool_use: ToolUse = field(default_factory=ToolUse)
    answer_schema: dict[str, Any] | None = None
    enable_reasoning: bool | None = None
    reasoning_effort: str | None = None
    cache_identity: Sequence[Any] = ()
    """JSON values. Requests share cached tokens only if these and their API keys are equal."""
