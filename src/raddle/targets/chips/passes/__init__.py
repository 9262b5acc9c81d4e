"""The passes that only these chips need.

`delegate` gives out the roles, `fuse` gives tiles their places, `skew` pipelines loops, and `pack` lays out the
scratchpad. `ChipTarget` runs the shared passes between them.
"""
