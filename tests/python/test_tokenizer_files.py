"""The ids and the text that a checkpoint's tokenizer files give, with AutoTokenizer as the reference."""

import json

import pytest
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import taut
from checkpoints import edit_json
from taut.text import PromptEncoder

requires_transformers_5_27 = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="the reference is Transformers 5.27"
)
CORPUS = ["the cat's  12 cats\n\n3 café sat on the mat.", "the\n\n  mat  sat 12 12", "हिन्दी हिन्दी"]
TEXTS = [
    *CORPUS,
    " the cafe\u0301 漢",
    "<s>the</s> cat <unk> <old> the<old>cat",
    "a <new> cat<new>the <other> <|endoftext|> <|padding|><eos> ▁<PRE>",
    "THE theme <NEW>",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content if m.content is string else m.content[0].text }}"
    "{{ eos_token }} {% endfor %}{{ image_token }}the"
)
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": " sat\n\n3"}]
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def train_tokenizer(style):
    """Both pipelines differ from that of every tokenizer class, as those of real checkpoints do."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", ignore_merges=True))
    alphabet = []
    if style == "byte_level":
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Metaspace()
    special_tokens = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens(["<old>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


def write_files(directory, style="byte_level", model_type="llama", **config):
    tokenizer = train_tokenizer(style)
    tokenizer.save(str(directory / "tokenizer.json"))
    edit_json(directory / "config.json", model_type=model_type)
    edit_json(directory / "tokenizer_config.json", chat_template=TEMPLATE, **config)
    return tokenizer


def describe_token(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "special": True} | flags


def describe_added_tokens(tokenizer):
    return {str(key): token.__getstate__() for key, token in tokenizer.get_added_tokens_decoder().items()}


def assert_matches_transformers(directory):
    reference, encoder = transformers.AutoTokenizer.from_pretrained(directory), PromptEncoder(directory)
    for text in TEXTS:
        ids = reference.encode(text)
        assert encoder.encode(text, 1000) == ids, text
        assert encoder.tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True), text
    expected = reference.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert encoder.encode_chat(CHAT, {}, 1000) == expected
    return encoder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_prefix_space": True, "legacy": True},
        {"add_prefix_space": False, "add_bos_token": False} | NAMED_TOKENS,
    ],
    ids=["defaults", "prefix_space", "no_prefix_space"],
)
@pytest.mark.parametrize(
    ("style", "tokenizer_class"),
    [
        ("byte_level", None),
        ("byte_level", "PreTrainedTokenizerFast"),
        ("byte_level", "GPT2Tokenizer"),
        ("byte_level", "Qwen2TokenizerFast"),
        ("byte_level", "Qwen3_5Tokenizer"),
        pytest.param("byte_level", "GPTNeoXTokenizer", marks=requires_transformers_5_27),
        pytest.param("byte_level", "LlamaTokenizerFast", marks=requires_transformers_5_27),
        ("sentencepiece", "TokenizersBackend"),
        ("sentencepiece", "LlamaTokenizer"),
        ("sentencepiece", "CodeLlamaTokenizer"),
        ("sentencepiece", "GemmaTokenizer"),
    ],
)
def test_tokenizer_classes(tmp_path, style, tokenizer_class, options):
    write_files(tmp_path, style, tokenizer_class=tokenizer_class, **options)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("tokenizer_class", [None, "GPT2Tokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize(
    "model_type",
    [
        *("qwen2", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl", "smolvlm", "smollm3", "lfm2"),
        *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "gemma3", "gemma3_text", "gemma4"),
        *("mistral", "ministral3", "mistral3", "phi3"),
        pytest.param("idefics3", marks=requires_transformers_5_27),
    ],
)
def test_model_type_selects_the_class(tmp_path, model_type, tokenizer_class):
    write_files(tmp_path, model_type=model_type, tokenizer_class=tokenizer_class, add_prefix_space=True)
    assert_matches_transformers(tmp_path)


@pytest.fixture(params=["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
def stored_tokenizer(request, tmp_path):
    return write_files(tmp_path, tokenizer_class=request.param, **NAMED_TOKENS)


@pytest.mark.parametrize(
    "flags",
    [{}, {"special": False, "normalized": True}, {"lstrip": True, "rstrip": True}, {"single_word": True}],
    ids=str,
)
def test_added_tokens_decoder(tmp_path, stored_tokenizer, flags):
    new_id = stored_tokenizer.get_vocab_size()
    entries = describe_added_tokens(stored_tokenizer)
    entries |= {"2": describe_token("</s>", **flags), str(new_id): describe_token("<new>", **flags)}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=entries)
    # The key supersedes both legacy files.
    edit_json(tmp_path / "added_tokens.json", **{"<other>": new_id + 1})
    edit_json(tmp_path / "special_tokens_map.json", eos_token="<other>")
    encoder = assert_matches_transformers(tmp_path)
    assert encoder.encode("<new>", 10) == [1, new_id, 2]
    assert encoder.eos_tokens == [2]


def test_legacy_files(tmp_path, stored_tokenizer):
    new_id = stored_tokenizer.get_vocab_size()
    edit_json(tmp_path / "added_tokens.json", **{"<other>": new_id + 1, "<new>": new_id, "<NEW>": new_id - 1})
    edit_json(
        tmp_path / "special_tokens_map.json",
        eos_token=describe_token("<new>", lstrip=True),
        pad_token=describe_token("mat", rstrip=True),
        additional_special_tokens=["<eos>"],
    )
    assert assert_matches_transformers(tmp_path).eos_tokens == [new_id]


@pytest.mark.parametrize(
    "config",
    [
        {"pad_token": "<other>", "sep_token": "<new>", "bos_token": None},
        {"mask_token": {"__type": "AddedToken"} | describe_token("<new>", lstrip=True, special=False)},
        {"pad_token": "<old>"},
        {"pad_token": "the"},
        {"image_token": "<new>", "additional_special_tokens": ["<other>"]},
        {"extra_special_tokens": ["<new>"], "additional_special_tokens": ["<other>"]},
        {"extra_special_tokens": {"image_token": "<new>"}},
        pytest.param(
            {"extra_special_tokens": {"image_token": "<new>"}, "additional_special_tokens": ["<other>"]},
            marks=requires_transformers_5_27,
        ),
        {"split_special_tokens": True},
        {"add_bos_token": False, "add_eos_token": False},
        {"model_max_length": 4, "truncation_side": "left", "fix_mistral_regex": True},
        {"clean_up_tokenization_spaces": True},
    ],
    ids=lambda config: "+".join(config),
)
def test_config_keys(tmp_path, stored_tokenizer, config):
    edit_json(tmp_path / "tokenizer_config.json", **config)
    assert_matches_transformers(tmp_path)


@requires_transformers_5_27
@pytest.mark.parametrize(
    "config",
    [{}, {"sanitize_control_tokens": True}, {"sanitize_control_tokens": True, "chat_control_tokens": []}],
    ids=str,
)
@pytest.mark.parametrize(("style", "name"), [("byte_level", "GPT2Tokenizer"), ("sentencepiece", "LlamaTokenizer")])
def test_control_tokens_in_a_message_stay_text(tmp_path, style, name, config):
    write_files(tmp_path, style, tokenizer_class=name, **NAMED_TOKENS, **config)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE + "{{ '<old>' }}")
    messages = [{"role": "user", "content": "the</s> cat<s><s>sat" + " <old> the" * bool(config)}]
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = PromptEncoder(tmp_path).encode_chat(messages, {}, 1000)
    assert ids == reference.apply_chat_template(messages, sanitize_control_tokens=True)["input_ids"]
    assert (ids.count(1), ids.count(2)) == (1, 1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tokenizer_class": "BertTokenizer"}, "'tokenizer_class' 'BertTokenizer' is not supported.*set it to"),
        ({"auto_map": {"AutoTokenizer": ["code.Tokenizer", None]}}, "'auto_map' names custom code"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "'fast_tokenizer_files' is not supported"),
        ({"init_inputs": ["a"]}, "'init_inputs' is not supported"),
        ({"add_prefix_space": "false"}, "'add_prefix_space' must be true, false or null, got 'false'"),
        ({"eos_token": 2}, "'eos_token' must be a string, or an object.*got 2"),
        ({"additional_special_tokens": "<new>"}, "'additional_special_tokens' must be a list"),
        ({"added_tokens_decoder": []}, "'added_tokens_decoder' must be an object"),
        ({"added_tokens_decoder": {"9000": describe_token("<new>")}}, "'<new>' is listed with id 9000, but the next"),
        ({"added_tokens_decoder": {"1": describe_token("<new>")}}, "'<new>' is listed with id 1, but the next"),
        ({"chat_control_tokens": "<old>"}, "'chat_control_tokens' must be a list"),
        (
            {
                "clean_up_tokenization_spaces": True,
                "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
            },
            "'clean_up_tokenization_spaces' is not supported",
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_rejected_keys(tmp_path, config, message):
    write_files(tmp_path, **config)
    with pytest.raises(taut.Error, match=rf"tokenizer_config\.json: .*{message}"):
        PromptEncoder(tmp_path)


def test_infilling_is_rejected(tmp_path):
    write_files(tmp_path, "sentencepiece", tokenizer_class="CodeLlamaTokenizer")
    with pytest.raises(taut.Error, match="fill_token '<FILL_ME>' is not supported"):
        PromptEncoder(tmp_path).encode("the <FILL_ME> sat", 100)


def test_a_newer_format_version_is_named(tmp_path):
    content = json.loads(train_tokenizer("byte_level").to_str())
    (tmp_path / "tokenizer.json").write_text(json.dumps(content | {"version": "2.0"}))
    with pytest.raises(taut.Error, match=r"tokenizer\.json has format version '2\.0'.*reads only version '1\.0'"):
        PromptEncoder(tmp_path)
