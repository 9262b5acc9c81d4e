"""Lets a drop-in state another project's signature once, and have its arguments handed on as a dict.

`locals()` would do that too, but torch.compile cannot trace it in torch 2.11.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

Parameters = ParamSpec("Parameters")
Given = dict[str, Any]  # a call's arguments, by the names of their parameters
# Takes the arguments that were given by position, how many there were (perhaps too many), and the keywords.
OrderCheck = Callable[[Given, int, Given], None]


def implemented_by(
    run: Callable[..., Any], *extras: Any, check_order: OrderCheck | None = None
) -> Callable[[Callable[Parameters, Any]], Callable[Parameters, Any]]:
    """Decorates a function that has no body. A call of it becomes `run(given, *extras)`.

    `given` has each parameter's argument or default. Under "kwargs" it has the keywords that name no parameter.
    `check_order` sees the call before Python does, so that it can explain arguments that do not fit.
    """

    def decorate(declared: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
        parameters = [x for x in inspect.signature(declared).parameters.values() if x.kind != x.VAR_KEYWORD]
        names = tuple(x.name for x in parameters)
        defaults = {x.name: x.default for x in parameters if x.default is not x.empty}

        @functools.wraps(declared)
        def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Any:
            by_position = dict(zip(names, arguments))
            if check_order is not None:
                check_order(by_position, len(arguments), keywords)
            declared(*arguments, **keywords)  # for Python's own errors, if the arguments do not fit
            named = {name: x for name, x in keywords.items() if name in names}
            others = {name: x for name, x in keywords.items() if name not in names}
            return run({**defaults, **by_position, **named, "kwargs": others}, *extras)

        return call

    return decorate
