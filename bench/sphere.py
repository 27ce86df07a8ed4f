"""Times DISCO layers, forward and backward, and prints one JSON line for each case and type.

16-bit types mean float32 parameters and input under autocast.
"""

import argparse
import importlib
import json
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from taut.bench import timing

ONE, HALF, QUARTER = (180, 360), (360, 720), (721, 1440)


def case(
    channels: tuple[int, int], grids: tuple[tuple[int, int], ...], cutoff: float, **changes: Any
) -> dict[str, Any]:
    sizes = dict(
        zip(["in_channels", "out_channels", "in_shape", "out_shape"], [*channels, grids[0], grids[-1]], strict=True)
    )
    return (
        sizes
        | {"kernel_shape": (3, 3), "basis_type": "harmonic", "basis_norm_mode": "mean", "theta_cutoff": cutoff}
        | changes
    )


WEATHER_CUTOFF = 0.02771993517873347
MAIN_CASES = {
    "one_deg_c64": case((64, 64), (ONE,), 0.017),
    "one_deg_c256": case((256, 256), (ONE,), 0.03),
    "half_deg_c256": case((256, 256), (HALF,), 0.017),
    "half_deg_c512": case((512, 512), (HALF,), 0.017),
    "down_c80": case((80, 512), (QUARTER, HALF), 0.017),
    "encoder": case((65, 780), (QUARTER, HALF), WEATHER_CUTOFF, groups=65),
    "processor": case((828, 828), (HALF,), WEATHER_CUTOFF),
    "decoder": case((780, 65), (QUARTER,), WEATHER_CUTOFF, groups=65),
}
OTHER_CASES = {
    "transposed": case((256, 128), (ONE, HALF), 0.03),
    "piecewise": case((128, 128), (HALF,), 0.017, basis_type="piecewise linear", kernel_shape=3),
    "bessel": case((128, 128), (HALF,), 0.03, basis_type="fourier-bessel"),
    "batch_16": case((64, 64), (ONE,), 0.04, batch=16),
    "three_channels": case((3, 3), (QUARTER,), 0.017),
    "wide_cutoff": case((64, 64), (ONE,), math.pi / 8),
    "odd_grid": case((128, 128), ((181, 363),), 0.04),
    "depthwise": case((256, 256), (HALF,), 0.017, groups=256),
}
CASES = MAIN_CASES | OTHER_CASES


def timed(device: str, work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    return timing.timed(work, *arguments, wait=torch.get_device_module(device).synchronize)


def prepare(module: Any, name: str, device: str, split: bool) -> tuple[torch.nn.Module, torch.Tensor, float]:
    arguments = dict(CASES[name])
    shape = [arguments.pop("batch", 1), arguments["in_channels"], *arguments["in_shape"]]
    transposed = arguments["out_shape"][1] > arguments["in_shape"][1]
    kind = f"{'Distributed' * split}DiscreteContinuousConv{'Transpose' * transposed}S2"
    layer, build_ms = timed(device, lambda: getattr(module, kind)(**arguments).to(device))
    if split:
        shape[2:] = layer.lat_in_shapes[layer.comm_rank_polar], layer.lon_in_shapes[layer.comm_rank_azimuth]
    return layer, torch.randn(shape, device=device, requires_grad=True), build_ms


def measure(layer: torch.nn.Module, x: torch.Tensor, dtype: torch.dtype, runs: int) -> dict[str, float]:
    device = x.device.type
    forward = torch.autocast(device, dtype, enabled=dtype.itemsize == 2)(layer.__call__)
    y, first_ms = timed(device, forward, x)
    dy = torch.randn_like(y)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(runs + 2):
        x.grad = None
        y, forward_ms = timed(device, forward, x)
        times.append((forward_ms, timed(device, y.backward, dy)[1]))
    medians = map(statistics.median, zip(*times[2:], strict=True))
    figures = dict(zip(["forward_ms", "backward_ms"], medians, strict=True), first_call_ms=first_ms)
    return figures | ({"peak_gb": torch.cuda.max_memory_allocated() / 1e9} if device == "cuda" else {})


def pretend_to_be_one_rank(module: Any, polar: int, azimuth: int, received: list[int]) -> None:
    """A rank at the north pole, where the work is greatest. Nothing is sent, and what would arrive is counted."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=polar * azimuth, store=FakeStore())
    module.init(dist.new_group(list(range(0, polar * azimuth, azimuth))), dist.new_group(list(range(azimuth))))
    dist.all_to_all_single = lambda out, *_: received.append(out.zero_().nbytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(MAIN_CASES))
    parser.add_argument("--others", dest="cases", action="store_const", const=list(OTHER_CASES), help="the other cases")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--module", default="taut.sphere", help="or torch_harmonics")
    parser.add_argument("--shard", nargs=2, type=int, metavar=("POLAR", "AZIMUTH"), help="time one rank of a split")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    module = importlib.import_module(arguments.module + ".distributed" * bool(arguments.shard))
    received: list[int] = []
    if arguments.shard:
        pretend_to_be_one_rank(module, *arguments.shard, received)

    for name in arguments.cases:
        for dtype in arguments.dtypes:
            layer, x, build_ms = prepare(module, name, arguments.device, bool(arguments.shard))
            figures = measure(layer, x, getattr(torch, dtype), arguments.runs) | {"build_ms": build_ms}
            if arguments.shard:
                received.clear()
                with torch.autocast(arguments.device, getattr(torch, dtype), enabled=dtype != "float32"):
                    layer(x)
                figures["forward_received_mb"] = sum(received) / 1e6
            rounded = {key: round(value, 3) for key, value in figures.items()}
            print(json.dumps({"case": name, "dtype": dtype, **rounded}), flush=True)
            del layer, x


if __name__ == "__main__":
    main()
