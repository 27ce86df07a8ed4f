"""What `taut serve` runs: one model behind OpenAI's HTTP API."""
