"""Functions under `functools.cache`, whose contents no snapshot can read or undo.

The trace keeps a memo for each: a plain dict that gets an item whenever the cache does. Snapshots watch that instead.
"""

from typing import Any

from raddle.language.context import current
from raddle.language.snapshot import Snapshot


def call_cached(function: Any, /, *args: Any, **options: Any) -> Any:
    """Calls a cached function, and notes a miss in its memo, where the open loops and branches see it as a fill.

    A trace that undoes fills uses the memo in place of the cache. The result outlives the call, so it is watched.
    """
    trace = current()
    name = function.__name__
    code = getattr(function.__wrapped__, "__code__", None)
    memo = trace.memos.setdefault(function, {})
    key = (args, *options.items(), *map(type, args))
    _add_to(trace.snapshots, name, memo)
    if code in trace.imitated:
        if key not in memo:
            memo[key] = function.__wrapped__(*args, **options)
        result = memo[key]
    else:
        misses = function.cache_info().misses
        result = function(*args, **options)
        if code and trace.snapshots and function.cache_info().misses > misses:
            memo.setdefault(key, result)
            trace.missed.add(code)
    watch(name, result)
    return result


def watch(name: str, x: Any) -> None:
    """Adds an object that no variable reaches to the snapshots of the kernel and of the open loops and branches."""
    trace = current()
    # It becomes a root even if the kernel reaches it already, since that may be only to write to it.
    if id(x) not in trace.kernel.roots:
        trace.kernel.add([(name, x)])
    _add_to(trace.snapshots, name, x)


def _add_to(snapshots: list[Snapshot], name: str, x: Any) -> None:
    """Adds the object to each of these snapshots that does not have it."""
    for snapshot in snapshots:
        if not snapshot.reaches(x):
            snapshot.add([(name, x)])
