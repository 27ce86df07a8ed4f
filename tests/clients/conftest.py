"""Tests with heavy dependencies, which scripts/check-clients runs. Every client talks to a server on loopback."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "python/serve"))
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    no_proxy="127.0.0.1,localhost",
)
