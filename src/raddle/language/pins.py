"""`with rd.role(...)`, the only `with` that a kernel may have."""

from dataclasses import dataclass
from typing import Any

from raddle.ir.roles import Role
from raddle.language.context import current, refuse


@dataclass
class Pin:
    """What `rd.role` gives. The ops that are traced inside its `with` statement belong to the role of this name."""

    name: str

    def __enter__(self) -> None:
        trace = current()
        self.outer = trace.role
        trace.role = Role(self.name)

    def __exit__(self, *_: object) -> None:
        current().role = self.outer


def pinned(manager: Any) -> Pin:
    """What a `with` statement enters in place of this manager: a copy, so that one pin can be nested in itself."""
    if not isinstance(manager, Pin):
        refuse("`with` takes only rd.role(...) in a kernel")
    return Pin(manager.name)
