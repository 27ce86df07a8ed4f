"""Text for tables and charts."""


def one_line(text: str) -> str:
    """Without line breaks and control characters, which a terminal would obey and XML forbids."""
    return "".join(character if character.isprintable() else " " for character in text)


def figure(value: float | None) -> str:
    """At least three significant digits."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
