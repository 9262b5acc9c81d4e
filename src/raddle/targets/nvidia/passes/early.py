"""A step of `pipeline`: issues together the products that wait for no other, in a loop with a lagging product.

It assumes that each product is an issue and an await. It guarantees an order that keeps every dependence.

A paper gives each product just before its use. But one that needs only loaded tiles could have run under earlier
vector work, as `dp` could in attention's backward pass.

    s = q @ k.T                         s = q @ k.T
    p = exp s                   =>      dp = do @ v.T
    dp = do @ v.T                       p = exp s
"""

from raddle.analysis.dependences import dependences, fetches
from raddle.ir.core import Block, Op
from raddle.ir.roles import Role


def with_early_products(body: Block) -> list[Op]:
    """The body's ops, with each product that needs only fetched tiles moved up to its role's first such product."""
    before = dependences(body)
    ops = list(body.ops)
    awaits = {op.args[0]: op for op in ops if op.kind == "await"}
    last_waits: dict[Role | None, Op] = {}  # for each role, that of the latest product which needs only fetched tiles
    for product in [op for op in ops if op.kind == "issue" and len(op.args) == 2]:
        needed, wait = _fetching_for(product, before), awaits.get(product.results[1])
        if needed is None or wait is None or not {product, *needed}.issuperset(before[wait]):
            continue
        if product.role in last_waits:
            at = ops.index(last_waits[product.role]) + 1
            moved = {*needed, product, wait}
            ops[at:] = sorted(ops[at:], key=lambda op: op not in moved)
        last_waits[product.role] = wait
    return ops


def _fetching_for(product: Op, before: dict[Op, list[Op]]) -> set[Op] | None:
    """All the ops of the step that must precede a product, or None if any does more than fetch a tile."""
    found: set[Op] = set()
    work = list(before[product])
    while work:
        op = work.pop()
        if op in found:
            continue
        is_on_scalars = bool(op.results) and not op.blocks and not any(value.shape for value in (*op.args, *op.results))
        if not is_on_scalars and not fetches(op):
            return None
        found.add(op)
        work += before[op]
    return found
