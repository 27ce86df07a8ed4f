"""The reasons for which a call runs eagerly."""


class Uncapturable(Exception):
    """A call cannot be replayed. The message is its fallback reason."""

    def __init__(self, reason: str, is_transient: bool = False) -> None:
        super().__init__(reason)
        self.is_transient = is_transient


def format_error(error: BaseException) -> str:
    """Returns the type and the first line of `error`, as valid UTF-8."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".encode(errors="replace").decode()
