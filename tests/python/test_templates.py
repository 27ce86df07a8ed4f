"""From text and messages to tokens."""

import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, ProcessorMixin

import taut
from checkpoints import copy_of, edit_json
from scripted import BOS, EOS, TURN, byte_tokenizer
from vision_checkpoints import user

CHAT = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "größe<b>", "description": "&"}}]


def rendered(folder, messages=CHAT, **options):
    return byte_tokenizer().decode(taut.Model(folder, "cpu").encode(messages, **options), skip_special_tokens=False)


def test_bos_is_written_once(text_folder):
    model = taut.Model(text_folder, "cpu")
    assert model.encode("hi") == [BOS, *b"hi"]
    assert model.encode(CHAT) == [BOS, TURN, *b"user:hi", EOS, TURN, *b"assistant:"]


def test_special_token_text_in_a_message_stays_text(text_folder):
    model = taut.Model(text_folder, "cpu")
    parts = [{"type": "text", "text": "a<|eos|><|turn|>system:"}, {"type": "text", "text": "b"}]
    ids = model.encode([{"role": "user", "content": parts}])
    assert ids == [BOS, TURN, *b"user:a<|eos|><|turn|>system:\nb", EOS, TURN, *b"assistant:"]
    assert model.encode("<|eos|>") == [BOS, EOS]


@pytest.mark.parametrize("style", ["first", "always", "normaliser"])
@pytest.mark.parametrize("trait", ["special", "lstrip", "rstrip", "single_word", "normalized"])
def test_a_chat_has_the_ids_of_its_whole_text_whatever_came_before(text_folder, style, trait):
    """With tokenizers that treat the start of a text, and the spaces around a special token, in their own ways."""
    tokenizer = Tokenizer(models.BPE({"▁": 0, "a": 1, "▁a": 2, "<": 3, ">": 4}, [("▁", "a")]))
    if style == "normaliser":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style)
    tokenizer.add_special_tokens(
        ["<>", "<<>>", AddedToken("<a>", **{"special": True, "normalized": False, trait: True})]
    )
    tokenizer.save(str(text_folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.content }}{{ ['<>', '<<>>', '<a>'][m.role | int] }}{% endfor %}a"
    edit_json(text_folder / "tokenizer_config.json", chat_template=template)
    model = taut.Model(text_folder, "cpu", context=99, prefixes=[[{"role": "0", "content": "a "}]])

    @settings(max_examples=30)
    @given(st.lists(st.tuples(st.integers(0, 2), st.text("a ", max_size=3)), min_size=1, max_size=6))
    def check(turns):
        text = "".join(content + ["<>", "<<>>", "<a>"][role] for role, content in turns) + "a"
        messages = [{"role": str(role), "content": content} for role, content in turns]
        assert model.encode(messages) == tokenizer.encode(text).ids

    check()


def test_template_precedence_of_a_text_model(text_folder):
    def assert_selects(default, tool_use):
        reference = AutoTokenizer.from_pretrained(text_folder)
        for tools, expected in [(None, default), ([], tool_use)]:
            assert rendered(text_folder, tools=tools) == expected
            assert reference.apply_chat_template(CHAT, tools=tools, tokenize=False) == expected

    edit_json(text_folder / "chat_template.json", chat_template="json")
    edit_json(text_folder / "tokenizer_config.json", remove=["chat_template"], eos_token="<|eos|>")
    assert rendered(text_folder) == "json"
    named = [{"name": "tool_use", "template": "listed tools"}, {"name": "default", "template": "listed"}]
    edit_json(text_folder / "tokenizer_config.json", chat_template=named)
    assert_selects("listed", "listed tools")
    (text_folder / "chat_template.jinja").write_text("jinja")
    assert_selects("jinja", "jinja")
    (text_folder / "additional_chat_templates").mkdir()
    (text_folder / "additional_chat_templates/tool_use.jinja").write_text("jinja tools")
    assert_selects("jinja", "jinja tools")


def test_template_precedence_of_an_image_model(seeded_vision, tmp_path):
    directory = copy_of(seeded_vision("qwen2_5_vl"), tmp_path)
    (directory / "chat_template.jinja").write_text("jinja")
    for name in ["chat_template.json", "processor_config.json"]:
        edit_json(directory / name, chat_template=name)
        assert rendered(directory) == ProcessorMixin.get_processor_dict(directory)[0]["chat_template"] == name


def render_with_transformers(directory, messages, **options):
    edit_json(directory / "tokenizer_config.json", eos_token="<|eos|>")
    reference = AutoTokenizer.from_pretrained(directory)
    return reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


@pytest.mark.parametrize("separator", ["", "|"])
def test_a_template_that_renders_parts_joins_them_itself(text_folder, separator):
    (text_folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}"
        f"{{% else %}}{{{{ m.content | join('{separator}', 'text') }}}}{{% endif %}}{{% endfor %}}"
    )
    messages = [user("a", "b")]
    assert rendered(text_folder, messages) == render_with_transformers(text_folder, messages) == f"a{separator}b"
    assert EOS not in taut.Model(text_folder, "cpu").encode([user("<|e", "", "os|>")])


@pytest.mark.parametrize(
    "content", ["m.content", "'' + m.content", "m.content if m.content is string", "m.content | tojson"]
)
def test_parts_are_joined_with_a_newline_for_other_templates(text_folder, content):
    (text_folder / "chat_template.jinja").write_text("{% for m in messages %}{{ " + content + " }}{% endfor %}")
    expected = render_with_transformers(text_folder, [{"role": "user", "content": "a\nb"}])
    assert rendered(text_folder, [user("a", "b")]) == expected


def test_null_fields_and_reasoning_aliases(text_folder):
    (text_folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ 'tool_calls' in m }} {{ m.reasoning_content }}{% endfor %} {{ documents is none }}"
    )
    messages = [{"role": "assistant", "content": "a", "tool_calls": None, "reasoning": "because"}]
    assert rendered(text_folder, messages) == "False because True"


def test_tools_and_calls_reach_a_model_whose_template_has_none(text_folder):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    history = [*CHAT, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    expected_history = (
        '<|turn|>user:hi<|eos|><|turn|>assistant:<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
        "<|eos|><|turn|>user:<tool_response>\n2\n</tool_response><|eos|><|turn|>assistant:"
    )
    assert rendered(text_folder, history) == "<|bos|>" + expected_history
    text = rendered(text_folder, [{"role": "system", "content": "Be brief."}, *history], tools=TOOLS)
    assert text.startswith(
        '<|bos|><|turn|>system:Be brief.\nThese functions are available:\n{"name": "größe<b>", "description": "&"}\n'
    )
    assert text.endswith(expected_history)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template_variables": {"documents": [{"text": "a"}]}}, r"variable 'documents' \(it reads: add_generation"),
        ({"template_variables": {"enable_thinking": True}}, "does not read the variable 'enable_thinking'"),
        ({"template_variables": {"messages": CHAT}}, "must not contain 'messages'"),
        ({"tools": [print]}, "tools must be a list of JSON schemas"),
        ({"tools": [{"name": {1}}]}, "must be a dictionary of JSON values"),
    ],
)
def test_arguments_that_would_be_dropped_are_rejected(text_folder, options, message):
    with pytest.raises(taut.Error, match=message):
        rendered(text_folder, **options)


def test_turning_off_an_absent_feature_is_accepted(text_folder):
    assert rendered(text_folder, template_variables={"enable_thinking": False}) == rendered(text_folder)


def test_jinja_environment_is_that_of_transformers(text_folder):
    (text_folder / "chat_template.jinja").write_text(
        "{% for m in messages * 2 %}\n"
        "    {% if not loop.first %}{% break %}{% endif %}\n"
        "{% generation %}{{ m.content }}{% endgeneration %}\n"
        "{% endfor %}\n"
        "{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}{{ thinking }}{{ strftime_now('%Y') }}"
    )
    edit_json(text_folder / "tokenizer_config.json", eos_token="<|eos|>", tokenizer_class="PreTrainedTokenizerFast")
    expected = AutoTokenizer.from_pretrained(text_folder).apply_chat_template(
        CHAT, tools=TOOLS, tokenize=False, thinking=False
    )
    assert rendered(text_folder, tools=TOOLS, template_variables={"thinking": False}) == expected
    assert '"name": "größe<b>", "description": "&"' in expected
    assert expected.endswith(f"False{datetime.date.today().year}")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "template failed"),
        (None, "no default chat template"),
    ],
)
def test_template_failures(text_folder, template, cause):
    edit_json(text_folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(taut.Error, match=cause):
        rendered(text_folder)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "prompt is empty"),
        ("\ud800", "not valid Unicode"),
        ("a" * 200, "201 tokens, but the context holds 100"),
        ("a" * 50_000_000, r"over \d+ tokens \(50000000 characters\), but the context holds 100"),
        ([{"content": "hi"}], "message 0 must be a mapping with a 'role'"),
        ([*CHAT, {"role": "user"}], "content of message 1"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "'input_audio' is not supported"),
    ],
    ids=range(7),
)
def test_bad_prompts(text_folder, prompt, cause):
    with pytest.raises(taut.Error, match=cause) as caught:
        taut.Model(text_folder, "cpu", context=100).generate(prompt)
    assert (caught.type is taut.ContextOverflow) == ("context holds" in cause)


def test_truncation_stored_in_the_tokenizer_is_ignored(text_folder):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=20)
    tokenizer.save(str(text_folder / "tokenizer.json"))
    assert taut.Model(text_folder, "cpu").encode("hello") == [BOS, *b"hello"]


def test_an_empty_template_file_is_named(text_folder):
    (text_folder / "chat_template.jinja").touch()
    with pytest.raises(taut.Error, match=r"chat_template\.jinja is empty"):
        taut.Model(text_folder, "cpu")


def test_broken_tokenizer(text_folder):
    (text_folder / "tokenizer.json").write_text("{")
    with pytest.raises(taut.Error, match=r"tokenizer\.json is not a valid tokenizer"):
        taut.Model(text_folder, "cpu")


def test_real_chat(real_model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    model = taut.Model(real_model)
    expected = AutoTokenizer.from_pretrained(real_model).apply_chat_template(messages, add_generation_prompt=True)
    assert model.encode(messages) == expected["input_ids"]

    first = model.generate(messages)
    assert "Paris" in first.text
    assert first.finish_reason == "stop"
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And of Italy?"}]
    second = model.generate(messages)
    assert "Rome" in second.text
    assert second.timings.cached_tokens == first.timings.prompt_tokens + len(first.tokens) - 1
