"""Passes that put a traced program into the form that the others expect.

The passes are `expand` and `simplify`. The other files hold the steps of `simplify`.
"""
