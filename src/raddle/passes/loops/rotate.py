"""Rewrites a loop so that the late stage of one step runs beside the early stage of the next."""

from dataclasses import dataclass

from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Role, Value
from raddle.ir.edit import clone
from raddle.machines import Machine
from raddle.targets.nvidia.passes.order import reorder, sink_waits


@dataclass
class Cut:
    loop: Op
    late: set[Op]
    allowed: dict[Role, int] | None  # registers, if the steady body is to be reordered
    behind: bool = False  # the late stage follows the next step's early one, which it does not feed

    def stage(self, late: bool) -> list[Op]:
        return [op for op in self.loop.body.ops if (op in self.late) == late]

    @property
    def state(self) -> list[Value]:
        """What the early stage hands to the late one, and through it to the next step."""
        inside = {*self.loop.body.params, *(value for op in self.stage(False) for value in op.results)}
        needed = [*(value for op in self.stage(True) for value in op.reads()), *self.loop.body.yields]
        return [value for value in dict.fromkeys(needed) if value in inside]

    def start(self, ops: list[Op], index: Value, carried: list[Value]) -> list[Value]:
        renamed = dict(zip(self.loop.body.params, [index, *carried]))
        ops += clone(self.stage(False), renamed)
        return [renamed[value] for value in self.state]

    def finish(self, ops: list[Op], state: list[Value]) -> list[Value]:
        renamed = dict(zip(self.state, state))
        late = clone(self.stage(True), renamed)
        for op in (x for top in late for x in (top.walk() if top.kind == "transfer" else [top])):
            op.attrs["stage"] = op.attrs.get("stage", 0) + 1
        ops += late
        return [renamed.get(value, value) for value in self.loop.body.yields]

    def steady_body(self, machine: Machine) -> Block:
        body = Block([self.loop.body.params[0].like(), *(value.like() for value in self.state)])
        early, late = list[Op](), list[Op]()
        body.yields = self.start(early, body.params[0], self.finish(late, body.params[1:]))
        body.ops = early + late if self.behind else late + early
        if self.behind:
            sink_waits(body)
        elif self.allowed is not None:
            reorder(body, machine, self.allowed)
        return body

    def signature(self) -> list[object]:
        """Equal for two cuts whose late stages do the same to their state."""
        numbers = {value: i for i, value in enumerate(self.state)}
        found: list[object] = [(value.dtype, value.shape, value.place, value.role) for value in numbers]
        for op in (inner for outer in self.stage(True) for inner in outer.walk()):
            for value in op.defined():
                numbers[value] = len(numbers)
                found.append((value.dtype, value.shape, value.place))
            found += [op.kind, op.role, op.attrs, [len(block.ops) for block in op.blocks]]
        uses = [
            v
            for op in self.stage(True)
            for x in op.walk()
            for vs in (x.args, *(b.yields for b in x.blocks))
            for v in vs
        ]
        return found + [numbers.get(value, value.identity) for value in (*uses, *self.loop.body.yields)]


def rotate(block: Block, chain: list[Cut], machine: Machine) -> Op:
    """Returns the branch that takes the place of the loops."""
    loops = [cut.loop for cut in chain]
    build, initial = Builder([], loops[0].position), loops[0].args[2:]
    runs = [build("lt", *loop.args[:2][:: 1 if loop.attrs["step"] > 0 else -1]) for loop in loops]
    started = [runs[0]]
    for this in runs[1:]:
        started.append(build("or", started[-1], this))

    def prologue(index: int) -> list[Value]:
        """Starts the first step of the first loop, from this one on, that has any."""
        cut = chain[index]
        if cut is chain[-1]:
            return cut.start(build.ops, cut.loop.args[0], initial)
        with build.inside(Block()) as here:
            here.yields = cut.start(build.ops, cut.loop.args[0], initial)
        with build.inside(Block()) as later:
            later.yields = prologue(index + 1)
        return build.op("if", [runs[index]], [value.like() for value in cut.state], [here, later]).results

    with build.inside(Block()) as some:
        state = prologue(0)
        for index, cut in enumerate(chain):
            (start, stop), step = cut.loop.args[:2], cut.loop.attrs["step"]
            build.position, second = cut.loop.position, build("add", start, step)
            start = build("where", started[index - 1], start, second) if index else second
            results = [value.like() for value in state]
            state = build.op("for", [start, stop, *state], results, [cut.steady_body(machine)], step=step).results
        some.yields = chain[-1].finish(build.ops, state)
    build.op("if", [started[-1]], loops[-1].results, [some, Block(yields=list(initial))])
    at = block.ops.index(loops[0])
    block.ops[at : at + len(loops)] = build.ops
    return build.ops[-1]
