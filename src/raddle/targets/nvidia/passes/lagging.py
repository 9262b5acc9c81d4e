"""A step of `pipeline`: orders the steady body of a loop in which a lagging product is to `lead`.

It assumes that the late stage follows the early one. It guarantees an order that keeps every dependence.

Products that read both operands from shared memory keep it busy, so a warp's own reads and writes there take hundreds
of cycles. In the written order a warp group would wait for each, with none of its products in flight. So each goes
under one of them:

    issue s;  await s;  read top             read top;  issue s;  await s
    ..                                       ..
    write ds;  issue dk              =>      issue dq (late);  issue dk
    issue dq (late)                          write ds
    await dk;  await dq;  store dq           await dq;  store dq;  await dk
"""

from collections.abc import Mapping

from raddle.analysis.dependences import dependences, descendants, fetches
from raddle.analysis.values import index_tiles
from raddle.ir.core import Block, Op
from raddle.ir.roles import Role
from raddle.targets.nvidia.passes.order import Allowance, fits, sink_waits

_FOR_INDICES = 16  # registers that a mask's indices take, though they count for none


def order_with_lead(body: Block, allowed: Mapping[Role, Allowance]) -> None:
    """Orders a step in place. It reads no vector early for which the registers that are `allowed` would not do."""
    leads = _put_lagging_first(body)
    sink_waits(body)
    if leads:
        _release_before_writing(body)
        _read_vectors_early(body, allowed)


def _put_lagging_first(body: Block) -> bool:
    """Moves a lone lagging product ahead of the step's last own product, and returns whether there were such two.

    The tiles that the role pools are then written after both are issued. The rest of the late stage follows that.
    """
    lagging = [op for op in body.ops if "lags" in op.attrs]
    if len(lagging) != 1:
        return False
    (product,) = lagging
    early = [op for op in body.ops if "stage" not in op.attrs]
    late = [op for op in body.ops if "stage" in op.attrs]
    own = [op for op in early if op.kind == "issue" and op.role is product.role]
    if len(own) < 2:
        return False

    since, until = early.index(own[-2]), early.index(own[-1])
    pooling = descendants(dependences(body), [op for op in early[since:until] if _pools(op, product.role)])
    if own[-1] in pooling:
        return False
    first = [op for op in early[:until] if op not in pooling]
    writes = [op for op in early[:until] if op in pooling]
    issued = late.index(product) + 1
    body.ops = [*first, *late[:issued], own[-1], *writes, *late[issued:], *early[until + 1 :]]
    return True


def _pools(op: Op, role: Role | None) -> bool:
    """Whether the op sends a tile from this role to itself."""
    return op.kind == "transfer" and op.attrs["channel"].producer is role and op.attrs["channel"].stays_in_role


def _release_before_writing(body: Block) -> None:
    """Moves the awaits of the products before the lagging one, with their releases, above the writes that follow it.

    Those products have most likely ended by then, and the loader is waiting for their slots.
    """
    (product,) = [op for op in body.ops if "lags" in op.attrs]
    after = body.ops.index(product)
    end = next(at for at, op in enumerate(body.ops) if op.kind == "await" and op.args[0].op is product)
    start = next((at for at in range(after, end) if _pools(body.ops[at], product.role)), end)
    between = body.ops[start:end]
    writing = descendants(dependences(body), [op for op in between if op.kind not in ("await", "release")])
    body.ops[start:end] = sorted(between, key=lambda op: op in writing)


def _read_vectors_early(body: Block, allowed: Mapping[Role, Allowance]) -> None:
    """Moves each read of a vector above the products that are issued last before it."""
    before = dependences(body)
    if index_tiles(body):
        allowed = {role: most._replace(in_all=most.in_all - _FOR_INDICES) for role, most in allowed.items()}
    for read in [op for op in body.ops if op.kind == "read" and op.result.size == max(op.result.shape)]:
        ops = body.ops
        at = ops.index(read)
        earliest = max((ops.index(need) + 1 for need in before[read]), default=0)
        issues = [place for place in range(earliest, at) if ops[place].kind == "issue" and ops[place].role is read.role]
        if not issues:
            continue
        to = issues[-1]
        while to > earliest and (ops[to - 1].kind == "issue" or _only_finds_operands(ops[to - 1])):
            to -= 1
        body.ops = [*ops[:to], read, *ops[to:at], *ops[at + 1 :]]
        if not fits(body, allowed):
            body.ops = ops


def _only_finds_operands(op: Op) -> bool:
    """Whether the op fetches or views a tile in shared memory, or works on scalars."""
    return fetches(op) or (bool(op.results) and not op.blocks and not any(value.shape for value in op.results))
