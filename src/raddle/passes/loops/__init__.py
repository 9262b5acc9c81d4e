"""Passes that reshape loops."""
