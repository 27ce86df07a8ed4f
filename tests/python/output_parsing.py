"""Runs the output parser on text."""

from taut.output.parser import OutputParser


def parse_chunks(syntax, chunks):
    """Returns the reasoning, the content, and each call as [name, arguments]."""
    parser, texts, calls, source = OutputParser(syntax), {"reasoning": "", "content": ""}, [], ""
    for segments in [*map(parser.add, chunks), parser.add("", is_last=True)]:
        for segment in segments:
            source += segment.source
            if segment.kind in texts:
                texts[segment.kind] += segment.source
            elif segment.kind == "call":
                calls.append([segment.value, ""])
            elif segment.kind == "arguments":
                calls[-1][1] += segment.value
    assert source == "".join(chunks)
    return texts["reasoning"], texts["content"], calls


def parse_output(syntax, text):
    """Also checks that the result is the same for one chunk and for one character at a time."""
    parsed = parse_chunks(syntax, [text])
    assert parse_chunks(syntax, text) == parsed
    return parsed
