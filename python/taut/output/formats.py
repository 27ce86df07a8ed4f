"""How each model family marks its reasoning and its tool calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str


THINK_TAGS = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = (
    THINK_TAGS,
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
)


@dataclass(frozen=True)
class ToolFormat:
    """The syntax of a call, and the markers around it. Without `opening`, only the start of an answer can be a call."""

    style: Literal["json", "xml", "python", "gemma", "mistral"]
    opening: str = ""
    closing: str = ""
    is_list: bool = False
    """Whether one pair of markers encloses a list of calls."""
    arguments_key: str = "arguments"
    quote: str = ""
    """The string delimiter of the gemma style."""


HERMES = ToolFormat("json", "<tool_call>", "</tool_call>")
SMOLLM2 = ToolFormat("json", "<tool_call>", "</tool_call>", is_list=True)
LLAMA3 = ToolFormat("json", arguments_key="parameters")
QWEN_XML = ToolFormat("xml", "<tool_call>", "</tool_call>")
MISTRAL_LIST = ToolFormat("json", "[TOOL_CALLS]", is_list=True)
MISTRAL = ToolFormat("mistral", "[TOOL_CALLS]")
GEMMA = ToolFormat("gemma", "<|tool_call>", "<tool_call|>", quote='<|"|>')
LFM2 = ToolFormat("python", "<|tool_call_start|>", "<|tool_call_end|>", is_list=True)

TEMPLATE_SIGNATURES = (
    (QWEN_XML, ("<tool_call>", "<function=")),
    (GEMMA, ("<|tool_call>",)),
    (LFM2, ("<|tool_call_start|>",)),
    (LFM2, ("<|tool_list_start|>",)),
    (MISTRAL, ("[TOOL_CALLS]", "[ARGS]")),
    (MISTRAL_LIST, ("[TOOL_CALLS]",)),
    (HERMES, ("<tool_call>",)),
    (LLAMA3, ("ipython", "parameters")),
)
"""The first format whose strings all occur in a chat template is that template's."""


def detect_tool_format(template_source: str) -> ToolFormat | None:
    """The format that a chat template requests from its model."""
    matches = (entry for entry, strings in TEMPLATE_SIGNATURES if all(text in template_source for text in strings))
    return next(matches, None)


def select_fallback_tool_format(template_source: str) -> ToolFormat:
    """For a template without a known format. SmolLM2 was trained on one that its template does not contain."""
    return SMOLLM2 if "named SmolLM" in template_source else HERMES


def detect_reasoning_format(template_source: str, is_token: Callable[[str], bool]) -> ReasoningFormat | None:
    matches = (entry for entry in REASONING_FORMATS if entry.closing in template_source or is_token(entry.closing))
    return next(matches, None)


@dataclass(frozen=True)
class OutputSyntax:
    """What the output of one request can contain besides plain text."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False
    """Whether the prompt ends with the opening marker."""
    tool_format: ToolFormat = HERMES
    functions: Mapping[str, Any] = field(default_factory=dict)
    """The parameter schema of each function that may be called."""
