"""A scripted model that reasons and calls tools, with special tokens as its markers."""

from checkpoints import edit_json
from scripted import EOS, byte_tokenizer, write_reciter

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
REASONING = 'Draft: <tool_call>{"name": "wait", "arguments": {}}</tool_call> STOP'
CONTENT = "<b>Answer</b> STOP here"
ARGUMENTS = '{"city": "Oslo"}'
TEXTS = [REASONING, "<b>Answer</b> ", "STOP here", "Sure.", '{"name": "weather", "arguments": {"ci', 'ty": "Oslo"}}']
THINK, END_THINK, CALL, END_CALL, DRAFT, ANSWER, ANSWER_END, SURE, HEAD, TAIL = range(260, 270)
TEMPLATE = (
    "{% if tools %}Use <tool_call> for {{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for m in messages %}{{ m.reasoning_content }}{% for c in m.tool_calls %}{{ c.function.arguments.city }}"
    "{% endfor %}{{ m.content }}{% endfor %}"
    "{% if enable_thinking is defined %}<think>{% if not enable_thinking %}</think>{% endif %}{% endif %}"
)
WEATHER_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


def write_reasoning_checkpoint(directory):
    """A prompt that ends with "1" gets REASONING and CONTENT, and one with "2" gets "Sure." and a call of weather."""
    write_reciter(
        directory,
        [ord("1"), THINK, DRAFT, ord("\n"), END_THINK, ANSWER, ANSWER_END, EOS],
        [ord("2"), SURE, CALL, HEAD, TAIL, END_CALL, EOS],
    )
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens(TEXTS)
    tokenizer.save(str(directory / "tokenizer.json"))
    edit_json(directory / "tokenizer_config.json", chat_template=TEMPLATE)
    return directory
