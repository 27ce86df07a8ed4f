"""Shows results as a table for the terminal, and as a Markdown report."""

import re
from collections.abc import Callable
from pathlib import Path

from taut.bench.chart import draw_chart
from taut.bench.labels import figure, one_line
from taut.bench.results import Results, Row

COLUMNS: dict[str, Callable[[Row], str]] = {
    "Model": lambda row: row.model + (" (seeded)" if row.seeded else ""),
    "Engine": lambda row: row.setup,
    "Prompt": lambda row: str(row.prompt_tokens),
    "New": lambda row: str(row.new_tokens),
    "Clients": lambda row: str(row.concurrency or ""),
    "Prefill ms": lambda row: figure(row.prefill_ms),
    "Decode ms": lambda row: figure(row.decode_ms),
    "Sampled ms": lambda row: figure(row.sampled_decode_ms),
    "Total ms": lambda row: figure(row.total_ms),
    "Output tok/s": lambda row: figure(row.output_tokens_per_s),
    "Decode tok/s": lambda row: figure(row.decode_tokens_per_s),
    "Floor ms": lambda row: figure(row.floor_ms),
    "Share": lambda row: f"{row.floor_share:.0%}" if row.floor_share else "",
    "GPU MB": lambda row: figure(row.device_peak_mb),
    "Host MB": lambda row: figure(row.host_peak_mb),
    "Start-up s": lambda row: figure(row.startup_s),
}
TEXT_COLUMNS = 2
LEGEND = (
    "Prefill is the time to the first token, decode the time for each later one, and total the whole request. "
    "The floor is the time to read the weights and the KV cache once, and the share is the floor over decode. "
    "Memory is the peak. A seeded model has the published shape and random weights."
)
CONCURRENCY_LEGEND = (
    " With several clients, decode is the time for one token of each, and total runs to the last token of the last. "
    "The output rate counts the new tokens of all clients over that total, and the decode rate leaves out prefill."
)


def as_text(results: Results) -> str:
    facts = [f"{name}: {value}" for name, value in _facts(results)]
    return "\n".join([*map("  ".join, _table(results, one_line)), "", *map(one_line, facts)])


def as_markdown(results: Results) -> str:
    head, *body = _table(results, _escape)
    rule = ["---" if index < TEXT_COLUMNS else "--:" for index in range(len(head))]
    legend = LEGEND + (CONCURRENCY_LEGEND if any(row.concurrency for row in results.rows) else "")
    return "\n".join(
        [
            "# Generation speed\n",
            "![Time for a whole request](chart.svg)\n",
            *(f"| {' | '.join(cells)} |" for cells in [head, rule, *body]),
            f"\n{legend}\n",
            "## Hardware and versions\n",
            *(f"- {name}: {_escape(value)}" for name, value in _facts(results)),
            "",
        ]
    )


def write_report(results: Results, folder: Path) -> None:
    files = {"results.json": results.as_json(), "report.md": as_markdown(results), "chart.svg": draw_chart(results)}
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")


def _facts(results: Results) -> list[tuple[str, str]]:
    origins = dict.fromkeys(row.imported_from for row in results.rows if row.imported_from)
    return [
        *results.setting.items(),
        *(("Imported, not measured here", origin) for origin in origins),
        *(("Failed", failure) for failure in results.failures),
    ]


def _table(results: Results, clean: Callable[[str], str]) -> list[tuple[str, ...]]:
    """Padded cells by rows, without the columns that are empty."""
    rows = [row for group in results.groups() for row in group]
    columns = []
    for index, (title, cell) in enumerate(COLUMNS.items()):
        cells = [title, *(clean(cell(row)) for row in rows)]
        if index < TEXT_COLUMNS or any(cells[1:]):
            pad, width = str.ljust if index < TEXT_COLUMNS else str.rjust, max(map(len, cells))
            columns.append([pad(text, width) for text in cells])
    return list(zip(*columns, strict=True))


def _escape(text: str) -> str:
    """Also breaks up what GitHub would turn into a link, a formula or an emoji."""
    return re.sub(r"[\\`*_\[\]<>|&~#$@]|:(?! )|(?<=www)\.", r"\\\g<0>", one_line(text), flags=re.IGNORECASE)
