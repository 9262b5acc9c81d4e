"""Where a lagging product stands in its step."""

from itertools import pairwise

from raddle.ir.core import Block


def lag_leads(step: Block) -> bool:
    """Whether a loop's body has a lagging product, and issues one of the step's own after it."""
    products = [op for op in step.ops if op.kind == "issue"]
    return any("lags" in op.attrs and "stage" not in later.attrs for op, later in pairwise(products))
