"""Says which of the user's products ptxas is likely to mean, when it complains that it has serialised them.

ptxas names only the kernel. If registers are the reason, the model in `registers.py` knows where most are needed.
Otherwise it has lost track of a product, and the likeliest is the one that stays in flight over the most other work.
"""

from collections.abc import Iterator

from raddle.ir.core import Block, Op, Program
from raddle.targets.nvidia.registers import ProductPressure


def explain_complaint(program: Program, complaint: str) -> str:
    """The warning for a program, split into roles, of which ptxas has said this."""
    roles = [role for role in program.computing_roles if role.product_need]
    if not roles or not ("wgmma" in complaint or "GMMA" in complaint):
        return f"{program.position}: ptxas: {complaint}"
    if "insufficient register" in complaint:
        role = max(roles, key=lambda role: max(role.need, role.product_need) - role.registers)
        body = program.bodies[role]
        need, op = ProductPressure(body, role).fullest(body)
        reason = f"The products of the {role.name} role need most here: {need} or more of a thread's {role.registers}"
    else:
        flights = [flight for block in program.body.blocks() for flight in _flights(block)]
        _, op = max(flights, key=lambda flight: flight[0])
        reason = "It does not say where, but this product stays in flight over the most other work"
    return f"{op.position if op else program.position}: ptxas: {complaint}. {reason}"


def _flights(block: Block) -> Iterator[tuple[int, Op | None]]:
    """Yields each of the block's own products, after the number of ops from its issue to the wait that ends it."""
    for at, op in enumerate(block.ops):
        if op.kind != "issue":
            continue
        length = later_products = 0
        for other in block.ops[at + 1 :] + block.ops[: at + 1]:  # it may last into a loop's next step
            if other.kind == "await" and other.attrs["pending"] <= later_products:
                break
            length += 1
            if other.kind == "issue":
                later_products += 1
        yield length, op
