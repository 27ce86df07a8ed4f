"""Encodes text and messages with a checkpoint's tokenizer and chat template."""

import contextlib
import itertools
import re
from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from taut._native import ContextOverflow, Error
from taut.chat_template import TRIAL_TEXTS, ChatTemplate, load_chat_templates
from taut.control_tokens import ControlTokens
from taut.files import read_json
from taut.messages import Message, to_parts
from taut.output.formats import OutputSyntax, detect_reasoning_format
from taut.recent_cache import RecentCache
from taut.tokenizer_files import load_tokenizer
from taut.tool_prompt import adapt_history, get_functions, insert_markers, write_calls_as_text, write_tools_as_text

SEGMENT_CACHE_BYTES = 2 << 20
SEGMENT_OVERHEAD_BYTES = 256
"""The Python objects of one cache entry."""
PROMPT_TAIL_TOKENS = 16
"""Enough for a reasoning marker and the white space after it."""
GIL_RELEASE_CHARACTERS = 20_000


def _adapt_tool_messages(messages: Sequence[Message], tools: Any, template: ChatTemplate) -> Sequence[Message]:
    """Writes as text whatever the template would drop."""
    tool_format = template.tool_format
    has_unrendered_calls = "tool_calls" not in template.source and any(m.get("tool_calls") for m in messages)
    if template.has_tool_format:
        return (
            write_calls_as_text(messages, tool_format) if has_unrendered_calls else adapt_history(messages, tool_format)
        )
    unrendered_tools = tools if tools and "tools" not in template.variable_names else []
    if unrendered_tools or has_unrendered_calls:
        return write_tools_as_text(messages, unrendered_tools, tool_format)
    return messages


class PromptEncoder:
    def __init__(self, directory: Path) -> None:
        config, model_config = read_json(directory / "tokenizer_config.json"), read_json(directory / "config.json")
        self.knows_images = "vision_config" in model_config
        self.tiles_images = model_config.get("model_type") in ("idefics3", "smolvlm")
        """Whether the model is a SmolVLM. Its templates also print nothing for content that is a plain string."""
        loaded = load_tokenizer(directory, config, model_config)
        self.tokenizer = loaded.tokenizer
        self.eos_tokens = [] if loaded.eos_id is None else [loaded.eos_id]
        self.templates = load_chat_templates(directory, config, loaded.named_tokens, has_processor=self.knows_images)
        self.named_tokens = loaded.named_tokens
        self._fill_token = loaded.named_tokens.get("fill_token")
        self._splits_special_tokens = bool(config.get("split_special_tokens"))
        self.tokenizer.encode_special_tokens = self._splits_special_tokens
        self._control_tokens = {
            template: ControlTokens(self.tokenizer, config, template) for template in self.templates.values()
        }

        special = {key: token for key, token in self.tokenizer.get_added_tokens_decoder().items() if token.special}
        self._silent_ids = set(special)
        # What precedes one of these is tokenised the same whatever follows.
        self._borders = {t.content for t in special.values() if not (t.lstrip or t.single_word or t.normalized)}
        self._last_segments: dict[str, Sequence[int]] = {}
        self._kept_segments: dict[str, Sequence[int]] = {}
        # Keyed by the cache salt too, so that the time to encode reveals nothing of another client's messages.
        self._recent_segments: RecentCache[tuple[str, str], Sequence[int]] = RecentCache(
            SEGMENT_CACHE_BYTES, lambda key, ids: sum(map(len, key)) + 4 * len(ids) + SEGMENT_OVERHEAD_BYTES
        )

    def has_text(self, token: int) -> bool:
        """False for special tokens, and for the rows that a model has beyond its tokenizer."""
        return token not in self._silent_ids and self.tokenizer.id_to_token(token) is not None

    def encode(self, text: str, context: int, *, add_special_tokens: bool = True) -> list[int]:
        if self._fill_token and self._fill_token in text:
            raise Error(
                f"infilling with the tokenizer's fill_token {self._fill_token!r} is not supported; "
                "write the prefix, suffix and middle tokens in the prompt"
            )
        self._check_length(text, context)
        return self._encode(text, framed=add_special_tokens)

    def encode_markup(self, text: str) -> list[int]:
        """For a piece from within a prompt, which holds no user's text."""
        return self._encode(text)

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any], context: int, cache_salt: str = ""
    ) -> list[int]:
        """Only the template can write control tokens: their text within a message stays text."""
        tools = variables.get("tools")
        template = self.select_template(tools)
        template.check_variables(variables)
        messages = _adapt_tool_messages(messages, tools, template)
        messages = [{**message, "content": self._convert_content(message, template)} for message in messages]

        control_tokens = self._control_tokens[template]
        rendered = template.render(control_tokens.mark({**variables, "messages": messages}, context))
        rendered = insert_markers(rendered, template.tool_format)
        segments = control_tokens.split(rendered)
        self._check_length("".join(segments), context)
        if len(segments) > 1:
            return control_tokens.encode_segments(segments, self._encode)
        if self._splits_special_tokens:
            return self._encode(rendered)
        return self._encode_incrementally(rendered, control_tokens.pattern, cache_salt)

    def get_output_syntax(self, ids: Sequence[int], tools: Sequence[Mapping[str, Any]] | None) -> OutputSyntax:
        """For the answer to an encoded chat. Its template may have opened the reasoning, or closed it already."""
        template = self.select_template(tools)
        reasoning = detect_reasoning_format(template.source, lambda text: self.tokenizer.token_to_id(text) is not None)
        tail = self.tokenizer.decode(list(ids[-PROMPT_TAIL_TOKENS:]), False).rstrip() if reasoning else ""
        if reasoning and tail.endswith(reasoning.closing):
            reasoning = None
        is_open = reasoning is not None and tail.endswith(reasoning.opening)
        return OutputSyntax(reasoning, is_open, template.tool_format, get_functions(tools))

    def find_message_ends(self, ids: Sequence[int]) -> list[int]:
        """The lengths of the prefixes of an encoded chat that end with a message's terminator token.

        The terminator is included, and only the template can write it. So a prefix of such a length equals that of
        another chat only if its last message is whole in both.
        """
        terminators = self._message_terminators
        return [length for length, token in enumerate(ids, 1) if token in terminators]

    @cached_property
    def _message_terminators(self) -> set[int]:
        """The first special token that each template writes after the content of each role."""
        special_ids = {self.tokenizer.id_to_token(token): token for token in self._silent_ids}
        content, terminators = TRIAL_TEXTS[0], set()
        for template, control_tokens in self._control_tokens.items():
            for roles in (["system", "user"], ["user", "assistant", "user"]):
                with contextlib.suppress(Error):  # A template may reject a role.
                    messages: list[Message] = [{"role": role, "content": content} for role in roles]
                    messages = [{**m, "content": self._convert_content(m, template)} for m in messages]
                    for suffix in template.render({"messages": messages}).split(content)[1:]:
                        texts = control_tokens.pattern.findall(suffix)
                        terminators.update([special_ids[text] for text in texts if text in special_ids][:1])
        return terminators

    def select_template(self, tools: object) -> ChatTemplate:
        if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
            raise Error(f"tools must be a list of JSON schemas as dictionaries, got {tools!r}")
        name = "tool_use" if tools is not None and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise Error("the checkpoint has no default chat template; give the prompt as text")
        return self.templates[name]

    def _convert_content(self, message: Message, template: ChatTemplate) -> object:
        """A list of parts if the template renders one. Otherwise a string, with a newline between the texts."""
        parts = to_parts(message["content"])
        is_text = all(part["type"] == "text" for part in parts)
        if is_text and not self.tiles_images and (len(parts) < 2 or not template.supports_parts(message["role"])):
            return "\n".join(part["text"] for part in parts)
        return self._control_tokens[template].join_split_tokens(parts or to_parts(""))

    def keep_last_chat(self) -> None:
        """Spares every later chat that shares its turns from tokenising them."""
        self._kept_segments |= self._last_segments

    def _encode_incrementally(self, text: str, control_pattern: re.Pattern[str], cache_salt: str) -> list[int]:
        """Tokenises only what no recent chat had: a GPU computes a short question sooner than all is tokenised."""
        cuts = [match.start() for match in control_pattern.finditer(text) if match[0] in self._borders]
        segments = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        self._last_segments = encoded = {
            segment: self._kept_segments.get(segment)
            or self._recent_segments.get((cache_salt, segment))
            or array("i", self._encode(segment))
            for segment in set(segments)
        }
        self._recent_segments.update({(cache_salt, segment): ids for segment, ids in encoded.items()})
        return list(itertools.chain.from_iterable(map(encoded.__getitem__, segments)))

    def _encode(self, text: str, *, framed: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise Error(f"the prompt is not valid Unicode: {error}") from error
        if len(text) > GIL_RELEASE_CHARACTERS:  # Only the batch functions release the GIL.
            return list(self.tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids)
        return list(self.tokenizer.encode(text, add_special_tokens=framed).ids)

    def _check_length(self, text: str, context: int) -> None:
        """Refuses a text that is far too long without tokenising all of it."""
        length = 8 * context + 4096
        while length < len(text):
            count = len(self._encode(text[:length]))
            if count > context + 64:  # The cut may change the last few tokens.
                raise ContextOverflow(
                    f"the prompt has over {count} tokens ({len(text)} characters), but the context holds {context}; "
                    "shorten it or load the model with a larger context"
                )
            length *= 2
