"""Passes that put tiles in the scratchpad."""
