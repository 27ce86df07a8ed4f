"""Renders messages with a checkpoint's chat template, in the Jinja environment that templates are written for."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from taut._native import Error
from taut.files import read_json, read_text
from taut.output.formats import ToolFormat, detect_tool_format, select_fallback_tool_format

TRIAL_TEXTS = ("FirstTrialPart", "SecondTrialPart")
TRIAL_HISTORIES = {"system": [], "user": [], "assistant": ["user"], "tool": ["user", "assistant"]}
"""For each role, the roles that templates expect before it."""


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _parse_stored_templates(path: Path, config: Mapping[str, Any]) -> dict[str, str]:
    stored = config.get("chat_template") or {}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {entry.get("name"): entry.get("template") for entry in stored}
    sources = stored if isinstance(stored, dict) else {"default": stored}
    if not all(isinstance(name, str) and isinstance(source, str) for name, source in sources.items()):
        raise Error(f"{path}: 'chat_template' must be a string or a list of named templates")
    return sources


def _read_template_file(path: Path) -> str:
    if not (source := read_text(path)).strip():
        raise Error(f"{path} is empty; download it again, or delete it")
    return source


def _read_sources(directory: Path, tokenizer_config: Mapping[str, Any], has_processor: bool) -> dict[str, str]:
    """The templates by name, from the first source that has any, in the order of Transformers."""

    def read_stored(name: str) -> dict[str, str]:
        return _parse_stored_templates(directory / name, read_json(directory / name))

    if has_processor and (sources := read_stored("processor_config.json") or read_stored("chat_template.json")):
        return sources
    paths = {"default": directory / "chat_template.jinja"}
    paths |= {path.stem: path for path in directory.glob("additional_chat_templates/*.jinja")}
    return (
        {name: _read_template_file(path) for name, path in paths.items() if path.exists()}
        or _parse_stored_templates(directory / "tokenizer_config.json", tokenizer_config)
        or read_stored("chat_template.json")
    )


class ChatTemplate:
    """One template. It is compiled on first use."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **named_tokens}
        self._parts_support: dict[str, bool] = {}
        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
        )
        self._environment.filters["tojson"] = _to_json
        self._environment.globals["raise_exception"] = _raise_exception
        self._environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def render(self, variables: Mapping[str, object]) -> str:
        with _report_failure():
            return self._compiled.render({**self._defaults, **variables})

    @cached_property
    def variable_names(self) -> set[str]:
        """The variables that the template reads from its caller."""
        with _report_failure():
            return meta.find_undeclared_variables(self._environment.parse(self.source))

    @cached_property
    def has_tool_format(self) -> bool:
        """Whether the template lists the tools, and requests calls in a known format."""
        return detect_tool_format(self.source) is not None and "tools" in self.variable_names

    @cached_property
    def tool_format(self) -> ToolFormat:
        detected = detect_tool_format(self.source) if self.has_tool_format else None
        return detected or select_fallback_tool_format(self.source)

    @cached_property
    def literals(self) -> list[str]:
        """The template's own text and its string constants."""
        with _report_failure():
            tree = self._environment.parse(self.source)
        constants = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        return [*constants, *(node.data for node in tree.find_all(nodes.TemplateData))]

    def check_variables(self, variables: Mapping[str, object]) -> None:
        """Rejects a variable that would be dropped. False and None pass: they turn off a feature that is absent."""
        for name, value in variables.items():
            if name == "messages":
                raise Error("template_variables must not contain 'messages'; pass them as the prompt")
            if value is None or value is False or name in ("tools", "add_generation_prompt"):
                continue
            if name not in self.variable_names:
                supported = ", ".join(sorted(self.variable_names - {"messages"})) or "none"
                raise Error(
                    f"the chat template does not read the variable {name!r} (it reads: {supported}); "
                    "remove it, or put its content in a message"
                )

    def supports_parts(self, role: str) -> bool:
        """Whether the template renders a list of text parts for `role`. Others fail, or print nothing or its repr."""
        if role not in TRIAL_HISTORIES:
            role = "user"
        if role not in self._parts_support:
            message = {"role": role, "content": [{"type": "text", "text": text} for text in TRIAL_TEXTS]}
            history = [{"role": earlier_role, "content": "a"} for earlier_role in TRIAL_HISTORIES[role]]
            try:
                text = self.render({"messages": [*history, message], "add_generation_prompt": False})
            except Error:
                text = ""
            self._parts_support[role] = all(
                trial in text and repr(trial) not in text and json.dumps(trial) not in text for trial in TRIAL_TEXTS
            )
        return self._parts_support[role]

    @cached_property
    def _compiled(self) -> Template:
        return self._environment.from_string(self.source)


@contextmanager
def _report_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template is a program, and can raise anything.
        raise Error(f"the chat template failed: {error}") from error


def load_chat_templates(
    directory: Path, tokenizer_config: Mapping[str, Any], named_tokens: Mapping[str, str], *, has_processor: bool
) -> dict[str, ChatTemplate]:
    """The checkpoint's templates by name. Transformers reads an image model's through its processor."""
    sources = _read_sources(directory, tokenizer_config, has_processor)
    return {name: ChatTemplate(source, named_tokens) for name, source in sources.items()}
