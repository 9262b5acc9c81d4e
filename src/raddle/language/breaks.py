"""A `for` statement with a `break` in it. `jumps.py` has made the `break` an assignment to a flag, `going`.

A run-time loop carries that flag; see `loops.py`. An unrolled loop stops if the flag is false at compile time. Once it
is a run-time value, each further step is traced under a branch on it.
"""

import sys
from collections.abc import Iterator
from typing import Any

from raddle.language.branches import Branch
from raddle.language.context import current
from raddle.language.loops import Loop
from raddle.language.positions import user_frame
from raddle.language.regions import note_consumer

_END = object()  # stands for the item after the last


class BreakingLoop(Loop):
    """What a rewritten `for` statement iterates over, if it has a `break`."""

    def _unrolled(self) -> Iterator[Any]:
        """Yields the items until a step is known to have broken off.

        Each item is taken inside its step's branch, since a generator may store something as it makes one.
        """
        items = iter(self.iterable)
        note_consumer(items, self.statement, user_frame(), resumer=sys._getframe())
        going = self.statement.going_variable()
        assert going is not None
        item = None
        while item is not _END and going.get() is not False:
            branch = Branch(going.get(), self.statement)
            self.is_run_time = branch.is_run_time
            item = next(items, _END) if branch.runs(True) else _END
            if item is not _END:
                current().count_unrolled_step()
                going.set(True)
                yield item
            branch.switch()
            branch.merge()
