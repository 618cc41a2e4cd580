"""Streams of layers, chains and networks."""

# Pickles of format 1 name it here.
from fastconv._api.stream.state import restored_state

__all__ = ["restored_state"]
