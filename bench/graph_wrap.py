"""Times taut.graph.wrap beside eager calls and a hand-written graph, and measures device memory. Prints JSON lines."""

import argparse
import copy
import functools
import itertools
import json
import statistics
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

import taut.graph
from taut.bench.timing import timed

ROUND_COUNT = 5
MODES = ("standard", "adaptive", "hot")


def capture_by_hand(function: Callable[..., torch.Tensor], *examples: torch.Tensor) -> Callable[..., torch.Tensor]:
    """The usual recipe: copy the inputs in, replay a torch.cuda.graph and clone the output."""
    graph, buffers, stream = torch.cuda.CUDAGraph(), [example.clone() for example in examples], torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(*buffers)
    with torch.cuda.graph(graph, stream=stream):
        result = function(*buffers)

    def replay(*inputs: torch.Tensor) -> torch.Tensor:
        for index, buffer in enumerate(buffers):
            buffer.copy_(inputs[index])
        graph.replay()
        return result.clone()

    def replay_one_input(x: torch.Tensor) -> torch.Tensor:
        buffers[0].copy_(x)
        graph.replay()
        return result.clone()

    return replay_one_input if len(buffers) == 1 else replay


def call_each(call: Callable[..., Any], inputs: list[torch.Tensor]) -> None:
    for x in inputs:
        call(x)


def measure_microseconds(
    variants: dict[str, Callable[..., Any]], inputs: list[torch.Tensor], call_count: int
) -> dict[str, float]:
    """The variants alternate, so that a drift in the host's speed affects all of them. The first round warms up."""
    rounds: dict[str, list[float]] = {name: [] for name in variants}
    queue = list(itertools.islice(itertools.cycle(inputs), call_count))
    for _, (name, call) in itertools.product(range(ROUND_COUNT + 1), variants.items()):
        taut.graph.configure(replay_mode=name if name in MODES else "standard")
        rounds[name].append(1e3 * timed(call_each, call, queue, wait=torch.cuda.synchronize)[1] / call_count)
    taut.graph.configure(replay_mode="standard")
    return {name: round(statistics.median(times[1:]), 1) for name, times in rounds.items()}


def report(workload: str, figures: dict[str, float], wrapped: Any, **fields: object) -> None:
    counts = {key: wrapped.stats()[key] for key in ("capture_count", "eager_count")}
    print(json.dumps({"workload": workload, **figures, **fields, **counts}), flush=True)


def compare(workload: str, module: Any, inputs: list[torch.Tensor], call_count: int) -> None:
    variants = {"eager": module, "by_hand": capture_by_hand(module, inputs[0])}
    variants |= {mode: taut.graph.wrap(module) for mode in MODES}
    variants["assume_static"] = taut.graph.wrap(module, assume_static=True)
    setup_ms = timed(call_each, variants["standard"], inputs[:1] * 2, wait=torch.cuda.synchronize)[1]
    figures = measure_microseconds(variants, inputs, call_count)
    is_equal = all(torch.equal(variants["standard"](x), module(x)) for x in inputs)
    report(workload, figures, variants["standard"], equal=is_equal, first_two_calls_ms=round(setup_ms))


def time_layers() -> None:
    workloads = [
        ("one op", 1, [nn.GELU()]),
        ("12 x (LayerNorm, GELU)", 1, [make() for make in [lambda: nn.LayerNorm(1024), nn.GELU] * 12]),
        ("MLP, batch 32", 32, [nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)]),
        ("one op on 32 MiB", 8192, [nn.GELU()]),
    ]
    for name, row_count, parts in workloads:
        module = (nn.Sequential(*parts) if len(parts) > 1 else parts[0]).cuda()
        compare(name, module, [torch.randn(row_count, 1024, device="cuda") for _ in range(4)], call_count=400)


def time_models() -> None:
    import torchvision
    import transformers

    with torch.device("cuda"):
        resnet = torchvision.models.resnet18().eval()
        bert = transformers.BertModel(transformers.BertConfig()).eval()
        images = [torch.randn(1, 3, 224, 224) for _ in range(4)]
        sentences = [torch.randint(30_000, (1, 128)) for _ in range(4)]
        mask = (torch.arange(128)[None] < 100).long()
    compare("ResNet-18", resnet, images, call_count=30)
    compare("BERT-base, 128 tokens", lambda ids: bert(ids, mask).last_hidden_state, sentences, call_count=30)


def compare_training(
    workload: str, model: nn.Module, compute_loss: Callable[..., torch.Tensor], inputs: list[torch.Tensor]
) -> None:
    def make_step(transform: Callable[..., Any]) -> tuple[Callable[..., torch.Tensor], Any]:
        replica = copy.deepcopy(model)
        rate = torch.tensor(1e-4, device="cuda")
        optimizer = torch.optim.AdamW(replica.parameters(), rate, fused=True, capturable=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda index: 1 / (1 + index / 100))

        def step(x: torch.Tensor) -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = compute_loss(replica, x)
            loss.backward()
            optimizer.step()
            return loss.detach()

        transformed = transform(step)
        return lambda x: (transformed(x), scheduler.step())[0], transformed

    with torch.enable_grad():
        steps = {
            "eager": make_step(lambda step: step),
            "by_hand": make_step(lambda step: capture_by_hand(step, inputs[0])),
            "standard": make_step(taut.graph.wrap),
        }
        figures = measure_microseconds({name: step for name, (step, _) in steps.items()}, inputs, call_count=12)
    report(workload, figures, steps["standard"][1])


def time_training() -> None:
    import torchvision
    import transformers

    with torch.device("cuda"):
        mlp = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))
        resnet = torchvision.models.resnet18()
        bert = transformers.BertForMaskedLM(transformers.BertConfig())
        rows, images = [torch.randn(32, 1024) for _ in range(4)], [torch.randn(8, 3, 224, 224) for _ in range(4)]
        sentences = [torch.randint(30_000, (4, 128)) for _ in range(4)]
    compare_training("MLP step, batch 32", mlp, lambda model, x: nn.functional.mse_loss(model(x), x), rows)
    compare_training("ResNet-18 step, batch 8", resnet, lambda model, x: model(x).square().mean(), images)
    compare_training("BERT-base step, 4 x 128", bert, lambda model, ids: model(ids, labels=ids).loss, sentences)


def capture_forward_by_hand(model: Any) -> Callable[..., Any]:
    """A `forward` that replays its decode steps, with one graph for each cache."""
    forward, replays = model.forward, weakref.WeakKeyDictionary()

    @functools.wraps(forward)
    def run_forward(**kwargs: Any) -> Any:
        if kwargs["input_ids"].shape[1] > 1:
            return forward(**kwargs)
        tensors, structure = _pytree.tree_flatten(kwargs)
        cache = next(leaf for leaf in tensors if hasattr(leaf, "layers"))
        if cache not in replays:
            graph, buffers = torch.cuda.CUDAGraph(), _pytree.tree_map_only(torch.Tensor, torch.clone, tensors)
            with torch.cuda.graph(graph):
                output = forward(**_pytree.tree_unflatten(buffers, structure))
            replays[cache] = graph, [each for each in buffers if torch.is_tensor(each)], output.logits, type(output)
        graph, buffers, logits, output_type = replays[cache]
        for buffer, tensor in zip(buffers, filter(torch.is_tensor, tensors), strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return output_type(logits=logits.clone(), past_key_values=cache)

    return run_forward


def time_generate() -> None:
    """Microseconds per `generate` call, for the shape of Qwen2.5-0.5B and prompts of four lengths."""
    import transformers

    config = transformers.Qwen2Config(
        hidden_size=896, intermediate_size=4864, num_hidden_layers=24, num_attention_heads=14, num_key_value_heads=2
    )
    with torch.device("cuda"):
        model = transformers.Qwen2ForCausalLM(config).bfloat16().eval()
        prompts = [torch.randint(30_000, (1, length)) for length in (32, 24, 40, 28)]
    forward = model.forward

    def make_generate(variant_forward: Callable[..., Any], reuses_cache: bool) -> Callable[..., torch.Tensor]:
        cache = transformers.StaticCache(config=config, max_cache_len=160)

        def generate(prompt: torch.Tensor) -> torch.Tensor:
            model.forward = variant_forward
            cache.reset()
            options = {"past_key_values": cache} if reuses_cache else {"cache_implementation": "static"}
            return model.generate(prompt, max_length=160, do_sample=False, disable_compile=True, **options)

        return generate

    eager = make_generate(forward, reuses_cache=True)
    expected = eager(prompts[0])
    eager_microseconds = round(1e3 * timed(call_each, eager, prompts[:1], wait=torch.cuda.synchronize)[1], 1)
    for reuses_cache in (True, False):
        model.forward = forward
        forwards = {"by_hand": capture_forward_by_hand(model), "standard": taut.graph.wrap(forward)}
        variants = {name: make_generate(each, reuses_cache) for name, each in forwards.items()}
        figures = {"eager": eager_microseconds} | measure_microseconds(variants, prompts, call_count=4)
        workload = f"generate to 160 tokens, {'one cache' if reuses_cache else 'a new cache for each call'}"
        report(workload, figures, forwards["standard"], equal=torch.equal(variants["standard"](prompts[0]), expected))


def measure_memory() -> None:
    def get_used_mebibytes() -> int:
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return (total - free) >> 20

    wrapped = taut.graph.wrap(nn.Sequential(nn.Linear(256, 256), nn.GELU()).cuda())
    rows = torch.randn(1000, 256, device="cuda")
    over_replays, over_shapes = [], []
    for _ in range(5):
        for _ in range(20_000):
            wrapped(rows[:8])
        over_replays.append(get_used_mebibytes())
    for done, count in enumerate(torch.randperm(1000).add(1).tolist(), 1):
        for _ in range(64):  # Enough calls for the capture rate limit to admit each shape.
            wrapped(rows[:count])
        if done % 100 == 0:
            over_shapes.append(get_used_mebibytes())
    counts = {key: wrapped.stats()[key] for key in ("capture_count", "graph_count")}
    print(json.dumps({"MiB over 100,000 replays": over_replays, "MiB over 1,000 shapes": over_shapes, **counts}))


def main() -> None:
    parts = {
        "layers": time_layers,
        "models": time_models,
        "training": time_training,
        "generate": time_generate,
        "memory": measure_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    torch.manual_seed(0)
    with torch.no_grad():
        for name in parser.parse_args().parts:
            parts[name]()


if __name__ == "__main__":
    main()
