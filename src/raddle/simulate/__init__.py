"""Runs programs on numpy: in sequence as written, or as concurrent roles.

`sequential.py` has the interpreter, and `concurrent.py` interleaves one for each role. `role.py` is that interpreter of
one role, and `hardware.py` has what the roles share.
"""
