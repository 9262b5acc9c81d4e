"""A joined window, seen as the plain windows that it is made of."""

import dataclasses

from raddle.ir.core import Op


def segments_of(access: Op) -> list[Op]:
    """For each segment of a load's or a copy's window, from the top down, an op that covers only that segment.

    Those ops are in no program, and have only their indices for operands. An op on any other window is its own segment.
    """
    window = access.attrs["window"]
    if not window.is_joined:
        return [access]
    attrs = access.attrs.copy()
    attrs["window"] = single = dataclasses.replace(window, segments=1)
    indices, count = access.args[-window.index_count :], single.index_count
    return [
        Op(access.kind, indices[at : at + count], [], access.position, attrs) for at in range(0, len(indices), count)
    ]
