"""Functions under `functools.cache`, whose contents no snapshot can read or undo."""

from typing import Any

from raddle.language.context import current
from raddle.language.snapshot import Snapshot


def call_cached(function: Any, /, *args: Any, **options: Any) -> Any:
    """Calls the function, and notes each miss in a memo, where the open loops and branches see it as a fill.

    A trace that undoes fills uses that memo in place of the cache. The result outlives the call, so it is watched.
    """
    trace, name, code = current(), function.__name__, getattr(function.__wrapped__, "__code__", None)
    memo, key = trace.memos.setdefault(function, {}), (args, *options.items(), *map(type, args))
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
    if id(x) not in trace.kernel.roots:  # even if it is reached: that may be only to write to it
        trace.kernel.add([(name, x)])
    _add_to(trace.snapshots, name, x)


def _add_to(snapshots: list[Snapshot], name: str, x: Any) -> None:
    for snapshot in snapshots:
        if not snapshot.reaches(x):
            snapshot.add([(name, x)])
