"""One small SSA form, from the traced loop to the scheduled roles. It knows nothing of the language or the passes.

Start with `core.py`, which has values, ops, blocks and programs, and with the table of the kinds of op in `ops.py`.

- `types`, `layouts` and `limits`: what a value holds, where a tile lies, and how large things may be.
- `arrays`, `roles`, `copying`, `channels` and `attributes`: the things that ops refer to.
- `rules` and `meanings`: the longer entries of the table.
- `build`, `edit`, `carrying` and `chains`: tools for making and rewriting programs.
- `facts` and `verify`: what is known, and what is checked, after each pass.
- `printer` and `records`: showing a program, and showing the values in a running one.
"""
