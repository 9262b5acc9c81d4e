"""The tile language, and the tracer that turns a Python function written in it into a program."""
