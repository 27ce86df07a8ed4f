"""Times generation for a matrix of models and request sizes, beside the peers that are installed."""

import argparse
import signal
from pathlib import Path

import taut
from taut._native.bench import usable_cores
from taut.bench import machine, report
from taut.bench.jobs import Job
from taut.bench.matrix import ENGINES, Matrix, missing
from taut.bench.results import Results, read_imported
from taut.bench.shapes import SHAPES
from taut.cli import terminal
from taut.cli.values import whole_number
from taut.files import expand_path

DEFAULT_PEERS = ("transformers", "llama.cpp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"a hub name, a checkpoint directory, or a shape to fill with seeded weights: {', '.join(SHAPES)} "
        "(default: the first)",
    )
    axes = parser.add_argument_group("the matrix (each option takes several values)")
    positive = whole_number(1)
    axes.add_argument("--prompts", nargs="+", type=positive, default=[512, 1024, 2048], metavar="N", help="%(default)s")
    axes.add_argument("--new", nargs="+", type=whole_number(2), default=[32, 64], metavar="N", help="%(default)s")
    axes.add_argument(
        "--concurrency",
        nargs="+",
        type=whole_number(1, 256),
        default=[],
        metavar="N",
        help="time this many clients that send their requests at once, instead of a lone request",
    )
    axes.add_argument("--quantize", nargs="+", choices=["none", "int8", "int4"], default=["none"])
    axes.add_argument("--kv-cache", nargs="+", choices=["none", "int8"], default=["none"])
    axes.add_argument(
        "--graphs", nargs="+", choices=["on", "off"], default=["on", "off"], help="on a GPU; default: both"
    )
    peers = ["none", *(engine for engine in ENGINES if engine != "taut")]
    axes.add_argument("--peers", nargs="+", choices=peers, help=f"default: {' and '.join(DEFAULT_PEERS)}, if installed")

    method = parser.add_argument_group("method")
    method.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    method.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float16", "float32"])
    method.add_argument("--threads", type=positive, default=usable_cores(), metavar="N", help="for every engine")
    method.add_argument("--runs", type=positive, default=5, metavar="N", help="timed requests of each size")
    method.add_argument("--sampled", action="store_true", help="also time decode with top-k, top-p and a penalty")
    method.add_argument("--startup", action="store_true", help="also time `taut run` up to its first token")
    method.add_argument(
        "--checkpoints", type=expand_path, metavar="DIRECTORY", help="keep and reuse seeded and GGUF files here"
    )

    output = parser.add_argument_group("output")
    output.add_argument(
        "--import",
        dest="imports",
        action="append",
        type=expand_path,
        metavar="FILE",
        help="add figures from a JSON file",
    )
    output.add_argument("--json", action="store_true", help="print JSON instead of a table")
    output.add_argument(
        "--report", type=expand_path, metavar="DIRECTORY", help="write report.md, chart.svg and results.json"
    )


def main(arguments: argparse.Namespace) -> int:
    imported = [row for path in arguments.imports or [] for row in read_imported(path)]
    matrix = _matrix(arguments)
    if arguments.report:
        arguments.report.mkdir(parents=True, exist_ok=True)
    results = Results()
    # As Ctrl-C does, this keeps the figures so far and removes gigabytes of scratch files.
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        matrix.run(results, terminal.note)
    finally:
        signal.signal(signal.SIGTERM, usual)
        if results.rows or results.failures:
            results.rows += imported
            print(results.as_json() if arguments.json else report.as_text(results))
        if results.rows and arguments.report:
            report.write_report(results, arguments.report)
    return int(bool(results.failures))


def _matrix(arguments: argparse.Namespace) -> Matrix:
    def optional(names: list[str]) -> list[str | None]:
        return [None if name == "none" else name for name in dict.fromkeys(names)]

    device = machine.choose_device(arguments.device)
    peers = []
    for peer in filter(None, optional(arguments.peers or list(DEFAULT_PEERS))):
        if not (reason := missing(peer, device, concurrent=bool(arguments.concurrency))):
            peers.append(peer)
        elif arguments.peers:
            raise taut.Error(f"{peer} cannot run: {reason}")
        else:
            terminal.note(f"leaving out {peer}: {reason}")
    prompts, new_tokens = (tuple(sorted(set(sizes))) for sizes in (arguments.prompts, arguments.new))
    return Matrix(
        models=list(dict.fromkeys(arguments.models or [next(iter(SHAPES))])),
        peers=peers,
        quantizations=optional(arguments.quantize),
        kv_caches=optional(arguments.kv_cache),
        graphs=[True] if device == "cpu" else [state == "on" for state in dict.fromkeys(arguments.graphs)],
        common=Job(
            Path(),
            device,
            arguments.threads,
            prompts,
            new_tokens,
            arguments.runs,
            arguments.dtype,
            sampled=arguments.sampled,
            concurrency=tuple(sorted(set(arguments.concurrency))),
        ),
        startup=arguments.startup,
        checkpoints=arguments.checkpoints,
    )
