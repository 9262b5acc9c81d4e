"""Passes that put tiles in the scratchpad.

`channels` gives each tile a ring of slots, and `slots` says which tiles share one. Then a pass sizes the rings and lays
them out: `allocate`, or a target's own. Any such pass is built on `depths` and on the allocator in `scratchpad`.
`lifetimes` and `staging` serve `allocate`.
"""
