"""What run-time loops and branches share: the variables that they assign, and a watch on all other Python state.

A body is traced once, but it runs any number of times, or not at all. That is right only if the trace changes no Python
state but those variables, which become values of the program. So every other change is refused, but for two kinds:

- A fill only adds to some state, as a helper does that fills a cache.
- A change to unread state, such as a count or a log, is one that none of the kernel's code looks at; see `unread.py`.

Two checks show that these change no result: `loops.py` traces each body a second time, and `trace.py` traces the kernel
again with the changes undone.
"""

import inspect
from collections.abc import Sequence
from types import FrameType, FunctionType, GeneratorType
from typing import Any, NamedTuple, NoReturn

from raddle.errors import CompileError, Position
from raddle.ir.core import Block
from raddle.language.context import Fill, FixedList, current, refuse
from raddle.language.names import cells_of
from raddle.language.positions import is_internal, user_frame
from raddle.language.snapshot import Change, Snapshot
from raddle.language.unread import those_that_matter
from raddle.language.variables import Variable, branches_of


class Statement(NamedTuple):
    """What the rewriter knows of a `for` or an `if`."""

    mentions: Sequence[FunctionType] = ()  # functions that close over every variable that the statement mentions
    assigned: Sequence[str] = ()
    targets: Sequence[str] = ()  # of a `for`
    yields: bool = False

    def variables(self) -> list[Variable]:
        cells = {name: cell for function in self.mentions for name, cell in cells_of(function).items()}
        return [Variable(name, cells[name], name in self.targets) for name in self.assigned]


class Consumer(NamedTuple):
    """A `for` statement or a `yield from` that takes a generator's items."""

    statement: Statement
    frame: FrameType  # in which it stands
    generator: Any
    resumer: FrameType  # the frame that resumes the generator for it


def delegated(iterable: Any) -> Any:
    """Notes that the calling generator passes on this one's items, by `yield from`."""
    frame = user_frame()
    consume(iterable, Statement(yields=True), frame, resumer=frame)
    return iterable


def consume(iterable: Any, statement: Statement, frame: FrameType, resumer: FrameType) -> None:
    """Notes who takes the items, if this is a generator."""
    if isinstance(iterable, GeneratorType) and iterable.gi_frame:
        current().consumers[iterable.gi_frame] = Consumer(statement, frame, iterable, resumer)


def changed_in_place(name: str, position: Position) -> NoReturn:
    raise CompileError(
        f"`{name}`, or something that it holds, is changed in place inside this run-time loop or branch; "
        "assign to a plain variable in the body itself",
        position,
    )


def check_excused() -> None:
    """Refuses a change that was unread when it was made, but is not now. A cached function may bring in a reader."""
    trace = current()
    if read := those_that_matter([change for change, _ in trace.excused], trace.kernel):
        changed_in_place(read[0].name, next(position for change, position in trace.excused if change is read[0]))


class Region:
    """A run-time loop or branch. If it yields, the bodies of the loops that take the items run inside it too."""

    def __init__(self, statement: Statement) -> None:
        self.trace, self.build = current(), current().build
        self.statement, self.frame = statement, user_frame()
        self.consumers = self._find_consumers()
        everyone = [statement, *(consumer.statement for consumer in self.consumers)]
        self.variables = [variable for each in everyone for variable in each.variables()]
        self._mentions = [function for each in everyone for function in each.mentions]
        self._shared: set[Variable] = set()  # those whose lists something else holds too
        self._lists: list[tuple[Variable, list[Any], list[Any]]] = []  # each list that they held, with its items

    def _find_consumers(self) -> list[Consumer]:
        found, frame, statement = [], self.frame, self.statement
        while statement.yields:
            consumer = self.trace.consumers.get(frame)
            if consumer is None or frame.f_back is not consumer.resumer:
                refuse(
                    "a generator that yields inside a run-time loop or branch must be used directly by a `for` "
                    "statement or a `yield from`"
                )
            found.append(consumer)
            frame, statement = consumer.frame, consumer.statement
        return found

    def enter(self, block: Block) -> None:
        """Starts to trace into this block."""
        self.block = block
        self.trace.enter(block)

    def check_finished(self) -> None:
        """Refuses a body that ends in the middle of another's."""
        if self.trace.open[-1] is not self.block or self._find_consumers() != self.consumers:
            refuse("a run-time loop or branch was left unfinished here, by a generator perhaps")

    def watch(self) -> None:
        """Takes a snapshot of all that the body can reach, but for its own variables."""
        cells, generators = [x.cell for x in self.variables], [x.generator for x in self.consumers]
        snapshot = Snapshot(ignored=[*cells, *generators])
        for frame in self.frame, *(consumer.frame for consumer in self.consumers):
            snapshot.add_frame(frame)
        snapshot.add([*((x.name, x.get()) for x in self.variables), *(("", x) for x in self._mentions)])
        self.trace.snapshots.append(snapshot)

    def changes(self) -> tuple[list[Change], list[Change]]:
        """Ends the watch. Gives all that has changed since it began, and those changes that are not to unread state.

        A body's second trace is only a check, so what it changes is undone.
        """
        changes = self.trace.snapshots.pop().changes()
        mattering = those_that_matter(changes, self.trace.kernel)
        self.trace.excused += [(x, self.build.position) for x in changes if self.trace.repeating or not x.is_fill]
        if self.trace.repeating:
            for change in changes:
                change.undo()
        return changes, mattering

    def begin_body(self) -> None:
        """A body that is traced again needs no watch of its own, since the loop that repeats it allows no change."""
        if not self.trace.repeating:
            self.watch()

    def end_body(self) -> None:
        """Refuses any change to Python's state but a fill, which is noted, and undone if the trace is to try that."""
        trace = self.trace
        self.check_finished()
        if trace.repeating:
            return
        number, trace.regions = trace.regions, trace.regions + 1
        changes, mattering = self.changes()
        for change in mattering:
            if not change.is_fill:
                changed_in_place(change.name, self.build.position)
        if changes:
            trace.fills.append(Fill(number, (mattering or changes)[0].name, self.build.position, not mattering))
        if trace.undoes and trace.undoes(number):
            for change in changes:
                change.undo()

    def note_lists(self) -> None:
        """Call it wherever the variables' values flow into or out of the body, since lists are copied there."""
        for variable in self.variables:
            held = variable.get()
            if lists := [x for x in branches_of(held) if isinstance(x, list)]:
                self._lists += [(variable, x, list(x)) for x in lists]
                variable.set(None)
                elsewhere = _snapshot_of_stack()
                variable.set(held)
                if any(map(elsewhere.reaches, lists)) or len(set(map(id, lists))) < len(lists):
                    self._shared.add(variable)

    def fix_shared_lists(self, copied: Sequence[Variable]) -> None:
        """Forbids changes to the shared lists of these variables, and to their copies, since the two would part."""
        self.note_lists()
        for variable, held, items in self._lists:
            if variable in self._shared and variable in copied:
                self.trace.fixed_lists.append(FixedList(variable.name, self.build.position, held, items))


def _snapshot_of_stack() -> Snapshot:
    """Of all that the kernel and the helpers that it is inside of can reach."""
    snapshot, frame = Snapshot(), inspect.currentframe()
    while frame is not None and frame is not current().root:
        if not is_internal(frame.f_code.co_filename):
            snapshot.add_frame(frame)
            snapshot.add(frame.f_locals.items())
        frame = frame.f_back
    return snapshot
