"""Adapters between each HTTP API and the internal request."""
