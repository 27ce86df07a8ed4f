"""Draws each request's time as a bar of prefill and decode, in SVG."""

from xml.etree import ElementTree

from taut.bench.labels import figure, one_line
from taut.bench.results import Results

LABEL_WIDTH, BAR_WIDTH, WIDTH, LINE = 340, 420, 850, 20
LONGEST_LABEL = 52
TAUT, PEER, IMPORTED = "#0b6bcb", "#c2571a", "#6b7280"


def draw_chart(results: Results) -> str:
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif"})

    def add(tag: str, text: str = "", **attributes: object) -> None:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(svg, tag, named).text = one_line(text)

    add("rect", width="100%", height="100%", fill="white")
    y = LINE
    add("text", "Time for a whole request: prefill is dark, decode light. Each group has its own scale.", x=10, y=y)
    for group in results.groups():
        totals = [(row, row.total_ms) for row in group if row.total_ms]
        if not totals:
            continue
        y += LINE * 3 // 2
        title = f"{group[0].prompt_tokens} + {group[0].new_tokens} tokens, {group[0].model}"
        if group[0].concurrency:
            title += f", concurrency {group[0].concurrency}"
        add("text", title, x=10, y=y, font_weight="bold")
        scale = BAR_WIDTH / max(total for _, total in totals)
        for row, total in totals:
            y += LINE
            colour = IMPORTED if row.imported_from else TAUT if row.engine == "Taut" else PEER
            label = row.setup if len(row.setup) <= LONGEST_LABEL else row.setup[: LONGEST_LABEL - 1] + "…"
            add("text", label, x=LABEL_WIDTH - 8, y=y, text_anchor="end")
            for part, opacity in ((total, 0.45), (min(row.prefill_ms or 0, total), 1)):
                add(
                    "rect",
                    x=LABEL_WIDTH,
                    y=y - 12,
                    width=f"{part * scale:.1f}",
                    height=15,
                    fill=colour,
                    opacity=opacity,
                )
            add("text", f"{figure(total)} ms", x=f"{LABEL_WIDTH + total * scale + 6:.1f}", y=y)
    svg.attrib |= {"font-size": "12", "width": str(WIDTH), "height": str(y + LINE)}
    return ElementTree.tostring(svg, encoding="unicode")
