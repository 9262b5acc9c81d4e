"""The kinds of hardware that Raddle compiles for. `target.py` says what each must supply."""
