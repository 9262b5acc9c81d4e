"""The tile language, and the tracer that turns a Python function written in it into a program.

The tracer runs the kernel's function on stand-ins for its arguments. Each operation on a stand-in adds an op to the
program. Start with `trace.py`.

What a kernel's author uses:

    arrays, tiles         `rd.Array` and `rd.Tile`
    scalars               `rd.Scalar`
    functions, derivative `rd.zeros`, `rd.exp`, `rd.parallel` and the rest
    array_gradients       `rd.add_gradient`
    operands              the rules for element types and broadcasting
    shapes, joining       reshapes, transposes and slices; `rd.concatenate` and `rd.stack`
    ordering              `rd.scan`, `rd.sort` and `rd.topk`
    products, arithmetic  `@`; `**` and bit casts
    codes                 the decoding of quantised formats
    atomics, choices      `rd.atomic_add` and `rd.atomic_max`; `rd.choose`
    suggestions           advice for a name that Raddle lacks
    pins                  `with rd.role(...)`

Running the function:

    trace, context        the entry point, and the state of the trace in progress
    source, rewrite       find a function's text, and turn its `for` and `if` into calls
    hooks                 what those calls reach
    loops, branches       run-time loops and branches; `regions` and `variables` have what they share
    builtins, text        `range`, `min`, `isinstance`, `str` and others, on run-time values
    positions             the user's line, for ops and errors

Making sure that one run of a body stands for all of its runs:

    snapshot, places      record the Python state that a body can reach, and tell what it changed
    names                 the names that some code mentions
    unread, caches        the harmless changes: counts, logs and caches
    sameness              compares two traces

Deciding whether a later call can use the same plan:

    constants             keys for compile-time constants
    reads                 the globals and other Python values that the kernel read
"""
