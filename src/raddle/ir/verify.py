"""The rules that every program obeys, checked after every pass. A breach is a fault in Raddle, not in the kernel.

- Each value is defined once, and is used only after that, within the block that defines it.
- Each op has the attributes, the blocks and the types that its row of the table in `ops.py` asks for.
- The result of an `issue` is only carried, accumulated onto or collected.
- A loop is done with an accumulator that it carries before it starts the next one, since the two share their registers.

This runs for every candidate schedule, so it makes one walk and builds no message unless something is wrong.
"""

import inspect

from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.ops import KINDS, Kind


class InvalidProgram(AssertionError):
    """A program breaks a rule of the IR."""


def verify(program: Program) -> None:
    """Raises `InvalidProgram` at the first op that breaks a rule."""
    _Checker(program).check_block(program.body, owner=None)


class _Checker:
    """Walks one program in order, and keeps track of the values that an op may use."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.defined: set[Value] = set()  # by any op so far
        # Each value that is in scope is in one of these two.
        self.usable = program.sizes | set(program.scalars.values())
        self.in_flight: set[Value] = set()  # the accumulators that `issue` ops give

    def check_block(self, block: Block, owner: Op | None) -> None:
        """Checks a block of this op, or the program's body, and everything in it."""
        usable = self.usable
        usable.update(block.params)
        local = list(block.params)
        for op in block.ops:
            for value in op.args:
                if value not in usable and value.literal is None:
                    self._check_other_use(value, op)
            self._define(op)
            for inner in op.blocks:
                self.check_block(inner, op)
            check_op(op)
            usable.update(op.results)
            local += op.results
            if op.kind == "issue":
                usable.remove(op.result)
                self.in_flight.add(op.result)
        if owner and owner.kind == "for" and not self.in_flight.isdisjoint(block.yields):
            self._check_carried_accumulators(block)
        for value in block.yields:
            if value not in usable and value.literal is None:
                self._check_other_use(value, owner)
        usable.difference_update(local)
        self.in_flight.difference_update(local)

    def _check_carried_accumulators(self, body: Block) -> None:
        """Refuses a loop that uses the last step's accumulator after this step's has taken its registers."""
        for last, new in zip(body.params[1:], body.yields):
            first_product = None
            while new in self.in_flight and new.source in body.ops:
                first_product = new.source
                if not first_product.args[2:]:
                    break
                new = first_product.args[2]
            if first_product is None:
                continue
            for op in body.ops[body.ops.index(first_product) + 1 :]:
                if op.kind in ("issue", "collect") and last in op.args:
                    raise InvalidProgram(f"{op.position}: {op.kind} uses an accumulator that has been overwritten")

    def _define(self, op: Op) -> None:
        """Notes the values that the op defines, and refuses any that is not its own."""
        for value in op.defined():
            if value in self.defined or value.op is not op:
                raise InvalidProgram(f"{op.position}: {op.kind} defines a value that another op defines")
            self.defined.add(value)

    def _check_other_use(self, value: Value, user: Op | None) -> None:
        """Refuses the use of a value that not every op may use, unless it is a proper use of an accumulator."""
        if value not in self.in_flight:
            fault = "where it is not defined"
        elif user and _may_take_in_flight(user, value):
            return
        else:
            fault = "while its product is in flight"
        where = f"{user.position}: {user.kind}" if user else self.program.name
        raise InvalidProgram(f"{where} uses {value.name or 'a value'} {fault}")


def _may_take_in_flight(user: Op, accumulator: Value) -> bool:
    """Whether the op only carries this accumulator in flight, accumulates onto it or collects it."""
    if user.kind == "issue":
        return accumulator not in user.args[:2]
    return user.kind == "collect" or bool(user.blocks)


def check_op(op: Op) -> None:
    """Raises `InvalidProgram` if the op, taken alone, is not as its row of the table says."""
    row = KINDS[op.kind]
    if (op.attrs or row.needs) and not row.needs <= op.attrs.keys() <= row.attributes:
        raise InvalidProgram(f"{op.position}: {op.kind} {_fault_in_attributes(op, row)}")
    try:
        agrees = len(op.blocks) == row.blocks and row.rule(op)
    except ValueError:  # the rule could not unpack the operands, results or axes that it expects
        agrees = False
    if not agrees:
        fault = f"{op.position}: {op.kind} has operands and results whose types or places do not agree"
        raise InvalidProgram(f"{fault}\n    {inspect.getdoc(row.rule)}")


def _fault_in_attributes(op: Op, row: Kind) -> str:
    """Says which attributes the op lacks, or else which it should not have."""
    if missing := row.needs - op.attrs.keys():
        return f"lacks the attribute {', '.join(sorted(missing))}"
    return f"may not have the attribute {', '.join(sorted(op.attrs.keys() - row.attributes))}"
