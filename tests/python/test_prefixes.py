"""Fixed prefixes, separate weights for prefill, and EdgeFM's engine.json."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import taut
from checkpoints import SHAPES, copy_of, edit_json, edit_tensors, random_ids, seeded_model

FIRST, SECOND = random_ids(171, 300), random_ids(33, 300, seed=1)


@pytest.fixture(scope="module")
def checkpoint(seeded):
    return seeded("qwen2-window")


@pytest.fixture(scope="module")
def plain(checkpoint, device):
    return taut.Model(checkpoint, device, "float32", context=512, cache_tokens=512)


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_prefixes_survive_other_requests(checkpoint, device, plain, draft):
    prefixes = [FIRST, np.array(SECOND), FIRST[:40]]
    model = taut.Model(checkpoint, device, "float32", context=512, cache_tokens=512, prefixes=prefixes, draft=draft)
    assert model.cache_bytes > plain.cache_bytes
    for prompt, cached in [
        ([*FIRST, 1, 2], 171),
        ([*SECOND, 3], 33),
        ([7] * 400, 0),
        ([8] * 400, 0),
        (FIRST, 170),
        (SECOND[:20] + FIRST, 20),
        ([*FIRST, 1, 2, 3, 4], 171),
        ([*FIRST, 1, 2, 3, 5], 174),
    ]:
        result = model.generate(prompt, max_tokens=8)
        assert (result.timings.cached_tokens, result.tokens) == (cached, plain.generate(prompt, max_tokens=8).tokens)


def test_prefixes_of_text_and_messages(text_folder, device):
    system = [{"role": "system", "content": "Be brief."}]
    model = taut.Model(text_folder, device, prefixes=[system, "Once upon"])
    for prompt, fixed in [
        ([*system, {"role": "user", "content": "Hi"}], "^|system:Be brief.$"),
        ("Once upon a time", "^Once upon"),
    ]:
        assert model.generate(prompt, max_tokens=1).timings.cached_tokens == len(fixed)


@pytest.mark.parametrize(
    ("prefixes", "cause"),
    [
        ([[]], "a fixed prefix is empty"),
        ([[1] * 65], "a fixed prefix has 65 tokens, but the context holds 64"),
        ([[300]], "id 300 is outside"),
        ("text", "a list of prompts"),
        ([1, 2], "not int"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_bad_prefixes(checkpoint, prefixes, cause):
    with pytest.raises(taut.Error, match=cause):
        taut.Model(checkpoint, context=64, prefixes=prefixes)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_prompts_run_through_the_prefill_weights(seeded, device, tmp_path, name):
    other = seeded_model(SHAPES[name], seed=1).cpu().state_dict()
    decode = copy_of(seeded(name), tmp_path)
    edit_tensors(decode, lambda tensors: tensors.update({key: other[key] for key in tensors if ".layers." in key}))
    model = taut.Model(decode, device, "float32", prefill_source=seeded(name), prefill_chunk=16)
    tokens = model.generate(SECOND, max_tokens=6).tokens
    result = model.generate(SECOND, max_tokens=6, logprobs=0, cache_salt="cold")
    assert result.tokens == tokens

    first, second = (AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (seeded(name), decode))
    with torch.no_grad():
        prompted = first(torch.tensor([SECOND]))
        decoded = second(torch.tensor([tokens[:-1]]), past_key_values=prompted.past_key_values)
    expected = torch.cat([prompted.logits[0, -1:], decoded.logits[0]]).log_softmax(-1).max(-1)
    assert tokens == expected.indices.tolist()
    np.testing.assert_allclose([entry.logprob for entry in result.logprobs], expected.values, atol=1e-3)


def test_quantize_leaves_the_prefill_layers_alone(checkpoint, device, plain):
    both = taut.Model(checkpoint, device, "float32", "int4", prefill_source=checkpoint)
    narrow = taut.Model(checkpoint, device, "float32", "int4")
    errors = [np.abs(model.logits(SECOND) - plain.logits(SECOND)).mean() for model in (both, narrow)]
    assert (both.quantize, errors[0] < errors[1] / 4) == ("int4", True)


def test_prefill_weights_must_fit(seeded):
    with pytest.raises(taut.Error, match="not of the same architecture and sizes"):
        taut.Model(seeded("llama"), prefill_source=seeded("qwen3"))


@pytest.fixture
def engine_file(checkpoint, tmp_path):
    def write(**changes):
        slots = [
            {"request_id": 0, "prefix_token_ids": [], "max_tokens": 256},
            {"request_id": 4, "prefix_token_ids": SECOND, "max_tokens": 40},
        ]
        content = {
            "model_name": "Qwen2.5",
            "prefill_model_path": str(checkpoint),
            "decode_model_path": None,
            "runtime": {"device": "cpu", "device_id": 0, "use_cuda_graph": True, "num_threads": 0, "hw_profile": ""},
            "kvcache": {"dtype": "fp32", "attention_type": "gqa", "requests": slots},
            "sampling": {"max_new_tokens": 12, "temperature": 1.0, "top_k": 1, "top_p": 1.0, "seed": 0},
            "speculative": {"enabled": False, "algorithm": "EAGLE3", "draft_model": {"path": ""}},
            "operator_impl_table_path": "absent.json",
            "tuning": {"enabled": True},
            "metrics": {"enabled": False, "log_path": None},
        }
        for key, value in changes.items():
            content[key] = content.get(key, {}) | value if isinstance(value, dict) else value
        path = tmp_path / "engine.json"
        path.write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
        return path

    return write


@pytest.mark.filterwarnings("error")
def test_slots_of_an_engine_file(engine_file, plain, device):
    model = taut.Model(str(engine_file(runtime={"device": device})))
    assert (model.device, model.dtype, model.context) == (plain.device, "float32", 256)
    assert model.generate(FIRST, request_id=0).tokens == plain.generate(FIRST, max_tokens=12).tokens
    result = model.generate([*SECOND, 1, 2], request_id=4)
    assert result.tokens == plain.generate([*SECOND, 1, 2], max_tokens=5).tokens
    assert (result.timings.cached_tokens, result.finish_reason) == (33, "length")
    for prompt, slot, cause in [
        (FIRST, 1, "request_id 1 names no slot"),
        (SECOND[:9], 4, "differs at index 9"),
        (SECOND * 2, 4, "66 tokens, but the slot for request_id 4 holds 40"),
    ]:
        with pytest.raises(taut.Error, match=cause):
            model.generate(prompt, request_id=slot)


def test_an_engine_file_replaces_the_checkpoints_sampling(engine_file, checkpoint, plain, tmp_path):
    edit_json(copy_of(checkpoint, tmp_path) / "generation_config.json", repetition_penalty=0.2)
    sampling = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "seed": 5}
    expected = plain.generate(FIRST, max_tokens=12, **sampling).tokens
    model = taut.Model(engine_file(prefill_model_path="copy", sampling=sampling | {"stop_token_ids": [expected[8]]}))
    assert model.generate(FIRST).tokens == expected[: expected.index(expected[8]) + 1]
    assert model.generate(FIRST, temperature=0, max_tokens=2).tokens == plain.generate(FIRST, max_tokens=2).tokens


def test_an_engine_file_inside_its_checkpoint(folder):
    edit_json(folder / "engine.json", prefill_model_path=".")
    assert taut.Model(folder / "engine.json").vocab_size == 301


def test_arguments_win_over_an_engine_file(engine_file):
    model = taut.Model(engine_file(runtime={"device": "horizon"}), "cpu", "bfloat16", context=99)
    assert (model.device, model.dtype, model.context) == ("cpu", "bfloat16", 99)


def test_an_engine_file_names_other_checkpoints(engine_file, checkpoint, tmp_path):
    single = taut.Model(engine_file(decode_model_path=str(checkpoint)))
    assert (
        taut.Model(engine_file(decode_model_path=str(copy_of(checkpoint, tmp_path)))).weight_bytes > single.weight_bytes
    )
    drafted = taut.Model(engine_file(speculative={"enabled": True, "algorithm": "", "draft_model": {"path": "copy"}}))
    assert drafted.generate(FIRST, draft_tokens=1).timings.accepted_tokens == 5
    with pytest.warns(RuntimeWarning, match="EAGLE3, which is not supported; drafting by lookup"):
        model = taut.Model(engine_file(speculative={"enabled": True}))
    assert model.generate(FIRST, draft_tokens=1).tokens == single.generate(FIRST).tokens
    with pytest.warns(RuntimeWarning, match="'samplng' is not a setting"):
        taut.Model(engine_file(samplng={}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prefill_model_path": None}, "without 'prefill_model_path'"),
        ({"decode_model_path": "absent"}, "'decode_model_path' is \"absent\", which is not a directory"),
        ({"runtime": {"device": "horizon"}}, "'runtime.device' is 'horizon'"),
        ({"kvcache": {"dtype": "fp8"}}, "'kvcache.dtype' is 'fp8'"),
        ({"kvcache": {"attention_type": "MLA"}}, "'kvcache.attention_type' is 'mla'"),
        ({"kvcache": {"requests": [{"request_id": 1, "max_tokens": 9}] * 2}}, "is 1 in two slots"),
        ({"kvcache": {"requests": [{"request_id": 1, "prefix_token_ids": [1, 2], "max_tokens": 2}]}}, "more than 2"),
        ({"kvcache": {"requests": [{"request_id": 1, "prefix_token_ids": [300], "max_tokens": 9}]}}, "id 300"),
        ({"kvcache": {"requests": [3]}}, "'kvcache.requests' must be an object"),
        ({"sampling": {"num_beams": 4}}, "'sampling.num_beams' is not supported"),
        ({"sampling": {"top_k": "many"}}, "'sampling.top_k' must be a number"),
        ({"compact_vocab": {"enabled": True}}, "'compact_vocab' is not supported"),
        ({"task": "trajectory_planning"}, "'task' is 'trajectory_planning'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_cannot_be_honoured_are_refused_by_name(engine_file, changes, cause):
    with pytest.raises(taut.Error, match=cause):
        taut.Model(engine_file(**changes))
