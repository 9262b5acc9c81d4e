"""Passes that put a traced program into the form that the others expect."""
