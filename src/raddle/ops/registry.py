"""Every op, by name.

An op hands some calls to `library`, and `library` runs ops. Each op enters itself here when it is defined, so that
`library` finds it without importing it. Importing anything from `raddle.ops` defines them all.
"""

import inspect
from typing import Any, Protocol


class Op(Protocol):
    """What `library` and the drop-ins need of an `Operation`."""

    _parameters: dict[str, inspect.Parameter]  # with `View` in the annotations of those that may be arrays

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Runs the op."""

    def _eagerly(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Runs the op at once, without torch's dispatcher."""

    def _check(self, *arguments: Any, **options: Any) -> None:
        """Refuses what a call would, and runs nothing."""


OPERATIONS: dict[str, Op] = {}
