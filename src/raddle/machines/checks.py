"""What each field of a machine may hold."""

import dataclasses
import re
from typing import Any

from raddle.machines.capabilities import AMPERE

PORTS = ("host", "hexagon", "rv32", "hmx", "virgo")
_FLOATS = ("float32", "bfloat16", "float16")
_MOST = {"workers": 64, "queue_depth": 16, "most_residents": 16}
_LEAST_POWER_OF_2 = {"vector_bytes": 16, "tile_alignment": 1}
_MACHINE_OPTION = r"-m(?!llvm)[\w=+.-]+"  # features reach the compiler's command line, so no other option may pass


def unmet_requirement(field: dataclasses.Field[Any], value: Any) -> str | None:
    """Says what the field's value should be, or gives None if it is that."""
    if field.name == "operand_types":
        fits = _are_words(value, "|".join(_FLOATS)) and len(value) > 0
        requirement = f"a list of some of {', '.join(_FLOATS)}"
    elif field.name == "features":
        fits, requirement = _are_words(value, _MACHINE_OPTION), "a list of the compiler's -m options"
    elif field.name == "port":
        fits, requirement = value in PORTS, f"one of {', '.join(PORTS)}"
    elif field.type is str:
        fits, requirement = type(value) is str, "text"
    elif field.type is bool:
        fits, requirement = type(value) is bool, "true or false"
    else:
        return _unmet_by_number(field.name, value)
    return None if fits else requirement


def _unmet_by_number(name: str, value: Any) -> str | None:
    """As `unmet_requirement`, for a field that holds an integer."""
    is_integer = type(value) is int
    if name in _LEAST_POWER_OF_2:
        least = _LEAST_POWER_OF_2[name]
        return None if is_integer and value >= least and value.bit_count() == 1 else f"a power of 2 from {least}"
    if name == "capability":
        return None if is_integer and value >= AMPERE else f"a compute capability times ten, from {AMPERE} (Ampere)"
    if name in _MOST and is_integer and value > _MOST[name]:
        return f"at most {_MOST[name]}"
    least = 0 if name == "port_bytes" else 1
    return None if is_integer and value >= least else "a positive integer"


def _are_words(value: Any, pattern: str) -> bool:
    """Whether the value is a tuple of strings that match the pattern."""
    return isinstance(value, tuple) and all(isinstance(word, str) and re.fullmatch(pattern, word) for word in value)
