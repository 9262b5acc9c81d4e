"""Runs programs on numpy: in sequence as written, or as concurrent roles."""
