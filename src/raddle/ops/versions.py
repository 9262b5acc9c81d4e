"""Tells torch that a call has written the caller's `out`.

Autograd compares a tensor's version with the one that it saved. A kernel's stores do not change that by themselves, so
a backward pass would use an overwritten tensor without an error.
"""

import sys
from collections.abc import Callable
from typing import Any

from raddle.ops.running import Call


def counting_writes(call: Call, run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a run that also raises the version of `out`, if the call writes such a tensor.

    A run's last two arguments are the inputs and their addresses.
    """
    if "out" not in call.names:
        return run
    place = call.names.index("out")
    view = call.recipe.views[place]
    if view.library != "torch" or view not in call.recipe.updated:
        return run
    increment_version = sys.modules["torch"].autograd.graph.increment_version

    def counting(*arguments: Any) -> Any:
        *_, inputs, _ = arguments
        results = run(*arguments)
        increment_version(inputs[place])
        return results

    return counting
