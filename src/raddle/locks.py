"""Locks that survive `os.fork`.

A child has only the thread that forked it. A lock that any other thread held would stay locked there for good.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_native_calls: set[object] = set()
_native_calls_changed = threading.Condition()


def new_lock() -> threading.RLock:
    """A re-entrant lock that is free in a forked child. What it guards must be usable if its holder stops anywhere."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Has any fork wait until the `with` ends. Any number of threads may be inside.

    It is for calls of a C library whose own locks a child could not free.
    """
    call = object()
    with _native_calls_changed:
        _native_calls.add(call)
    try:
        yield
    finally:
        with _native_calls_changed:
            _native_calls.remove(call)
            _native_calls_changed.notify_all()


class cached_property(Generic[T]):
    """As that of `functools`, which in Python 3.11 holds a lock while it computes."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self.function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self.function.__name__, self.function(instance))
        return value


def _before_fork() -> None:
    """Waits until no thread is inside `delaying_forks`, and keeps any from entering."""
    _native_calls_changed.acquire()
    _native_calls_changed.wait_for(lambda: not _native_calls)


def _in_child() -> None:
    """Frees every lock that a thread of the parent held."""
    _native_calls_changed._at_fork_reinit()  # type: ignore[attr-defined]
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


os.register_at_fork(before=_before_fork, after_in_parent=_native_calls_changed.release, after_in_child=_in_child)
