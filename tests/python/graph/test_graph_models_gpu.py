"""Models from common libraries replay as one graph."""

import gc
import weakref

import pytest
import torch
import transformers
from graph_checks import assert_replays, assert_same, check_calls, needs_gpu, randn
from torch import nn

import taut.sphere
from taut.graph import wrap

pytestmark = needs_gpu
SMALL_CONFIG = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}


@pytest.mark.parametrize(
    ("library", "make_model"),
    [
        ("torchvision.models", lambda models: models.resnet18()),
        ("torchvision.models", lambda models: models.SwinTransformer([4, 4], 24, [2, 2], [2, 4], [4, 4])),
        ("timm", lambda timm: timm.create_model("vit_tiny_patch16_224", img_size=64)),
    ],
)
def test_image_models(library, make_model):
    model = make_model(pytest.importorskip(library)).cuda().eval()
    assert_replays(check_calls(model, lambda: (randn(1, 3, 64, 64),)))


def test_layers_with_their_own_fast_paths():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).cuda().eval()
    assert_replays(check_calls(encoder, lambda: (randn(2, 5, 32),)))
    padding = torch.arange(5, device="cuda").expand(2, 5) > 2
    check_calls(lambda x: encoder(x, src_key_padding_mask=padding), lambda: (randn(2, 5, 32),))
    assert_replays(check_calls(nn.LSTM(8, 8).cuda().eval()))
    assert_replays(check_calls(lambda x: torch.vmap(torch.dot)(x, torch.fft.fft(x).real), call_count=6))


def test_sphere_layer():
    layer = taut.sphere.DiscreteContinuousConvS2(2, 2, (17, 32), (17, 32), 3).cuda()
    assert_replays(check_calls(layer, lambda: (randn(1, 2, 17, 32),), call_count=6))


def test_triton_kernel():
    triton = pytest.importorskip("triton")

    @triton.jit
    def scale_kernel(pointer, scale, size: triton.language.constexpr):
        pointers = pointer + triton.language.arange(0, size)
        triton.language.store(pointers, triton.language.load(pointers) * scale)

    settings = {"scale": 2.0}
    wrapped = wrap(lambda x: scale_kernel[(1,)](x, settings["scale"], 32) and None)
    for settings["scale"] in (2.0,) * 12 + (3.0,) * 4:
        x = randn(32)
        expected = x * settings["scale"]
        wrapped(x)
        assert_same(x, expected)
    assert_replays(wrapped, capture_count=2)


@pytest.fixture
def bert():
    return transformers.BertModel(transformers.BertConfig(**SMALL_CONFIG)).cuda().eval()


def test_bert(bert):
    lengths, positions = iter(range(8, 16)), torch.arange(16, device="cuda")[None]

    def make_arguments():
        return torch.randint(1000, (1, 16), device="cuda"), (positions < next(lengths)).long()

    assert_replays(check_calls(bert, make_arguments, call_count=8))


def test_bert_without_a_mask_matches_a_manual_graph(bert):
    """Transformers tests whether it is being captured, and then attends through a mask, which rounds differently."""
    wrapped, token_ids, graph = wrap(bert), torch.randint(1000, (1, 16), device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(4):
        torch.testing.assert_close(wrapped(token_ids), bert(token_ids))
    with torch.cuda.graph(graph):
        expected = bert(token_ids)
    token_ids.random_(1000)
    graph.replay()
    assert_same(wrapped(token_ids), expected)


@pytest.fixture
def decoder():
    config = transformers.LlamaConfig(**SMALL_CONFIG, vocab_size=128, initializer_range=0.2, eos_token_id=None)
    return transformers.LlamaForCausalLM(config).cuda().eval()


def generate(model, prompt, **options):
    options = options or {"cache_implementation": "static"}
    return model.generate(
        prompt, max_length=32, disable_compile=True, output_logits=True, return_dict_in_generate=True, **options
    )


@pytest.mark.parametrize("keeps_caches", [False, True])
def test_generate_creates_a_static_cache_for_each_prompt(decoder, keeps_caches):
    prompts = [torch.randint(3, 128, (1, length), device="cuda") for length in (8, 8, 5, 11, 8)]
    expected = [generate(decoder, prompt) for prompt in prompts]
    decoder.forward = wrapped = wrap(decoder.forward)
    kept_keys, allocations = [], []
    for prompt, expected_output in zip(prompts, expected, strict=True):
        output = generate(decoder, prompt)
        assert_same(output.logits, expected_output.logits)
        cache = weakref.ref(output.past_key_values)
        kept_keys += [output.past_key_values.layers[0].keys] * keeps_caches
        del output
        assert cache() is None
        allocations += [torch.zeros(1, 2, 32, 32, device="cuda") for _ in range(len(allocations) % 3)] + [randn(1)]
    assert_same(kept_keys, [output.past_key_values.layers[0].keys for output in expected] * keeps_caches)
    assert not any(tensor.any() for tensor in allocations if tensor.dim() == 4)
    # Each prompt's prefill is eager, and so is the first decode step of all.
    assert wrapped.stats()["eager_count"] == len(prompts) + 1


def test_generate_with_the_callers_static_cache(decoder):
    cache = transformers.StaticCache(config=decoder.config, max_cache_len=32)
    prompts = [torch.randint(3, 128, (2, length), device="cuda") for length in (8, 5, 11)]

    def generate_all():
        torch.manual_seed(0)
        return [
            (cache.reset(), generate(decoder, each, past_key_values=cache, do_sample=True).logits) for each in prompts
        ]

    expected = generate_all()
    decoder.forward = wrapped = wrap(decoder.forward)
    assert_same(generate_all(), expected)
    assert_replays(wrapped)


def test_a_destroyed_cache_releases_its_memory(decoder):
    decoder.forward = wrap(decoder.forward)
    output = generate(decoder, torch.randint(3, 128, (1, 8), device="cuda"))
    keys = weakref.ref(output.past_key_values.layers[0].keys)
    gc.disable()
    try:
        del output
        assert keys() is None
    finally:
        gc.enable()
