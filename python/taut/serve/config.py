"""The operator's settings."""

from dataclasses import dataclass, field

from taut.options import Options
from taut.serve.access import Access


@dataclass(frozen=True)
class ServerConfig:
    name: str
    """The model's name in the API."""
    access: Access = field(default_factory=Access)
    queue: int = 256
    """Requests that may wait while max_sequences others run."""
    max_body_mb: int = 32
    sampling: Options = field(default_factory=Options)
    """Defaults for the options that a request leaves out."""
    default_max_tokens: int = 4096
    """Ends the answer to a request without max_tokens."""
    max_tokens_cap: int | None = None
    """Ends every answer, whatever its request specifies."""
