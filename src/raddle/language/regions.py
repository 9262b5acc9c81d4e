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
from raddle.language.context import Excused, Fill, FixedList, current, refuse
from raddle.language.names import cells_of
from raddle.language.positions import is_internal, user_frame
from raddle.language.rewrite import shown_name
from raddle.language.snapshot import Change, Snapshot
from raddle.language.unread import changes_to_read_state
from raddle.language.variables import Variable, containers_of


class Statement(NamedTuple):
    """What the rewriter knows of a `for`, a `while` or an `if`."""

    mentions: Sequence[FunctionType] = ()  # functions that close over every variable that the statement mentions
    assigned: Sequence[str] = ()  # the names of the variables that it assigns
    targets: Sequence[str] = ()  # those of them that stand between `for` and `in`
    yields: bool = False  # it has a `yield` in it
    going: str = ""  # of a loop with a `break`: the variable that the `break` makes false

    def variables(self) -> list[Variable]:
        """The variables that the statement assigns."""
        cells = {name: cell for function in self.mentions for name, cell in cells_of(function).items()}
        return [Variable(shown_name(name), cells[name], name in self.targets) for name in self.assigned]

    def going_variable(self) -> Variable | None:
        """The variable that says whether the loop has yet to come to a `break`, if it has one."""
        return self.variables()[self.assigned.index(self.going)] if self.going else None


class Consumer(NamedTuple):
    """A `for` statement or a `yield from` that takes a generator's items."""

    statement: Statement
    frame: FrameType  # in which it stands
    generator: Any
    resumer: FrameType  # the frame that resumes the generator for it


def note_consumer(iterable: Any, statement: Statement, frame: FrameType, resumer: FrameType) -> None:
    """Notes who takes the items, if this is a generator that has not ended."""
    if isinstance(iterable, GeneratorType) and iterable.gi_frame:
        current().consumers[iterable.gi_frame] = Consumer(statement, frame, iterable, resumer)


def delegated(iterable: Any) -> Any:
    """Notes that the calling generator passes on these items by `yield from`, and returns them."""
    frame = user_frame()
    note_consumer(iterable, Statement(yields=True), frame, resumer=frame)
    return iterable


def refuse_change_in_place(name: str, position: Position) -> NoReturn:
    """Raises the error for the loop or branch at this position, which changes what the variable reaches."""
    raise CompileError(
        f"`{name}`, or something that it holds, is changed in place inside this run-time loop or branch; "
        "assign to a plain variable in the body itself",
        position,
    )


def check_excused() -> None:
    """Refuses a change that was unread when it was made, but is read by the end of the trace.

    A cached function's result may bring in the code that reads it.
    """
    trace = current()
    read = changes_to_read_state([excused.change for excused in trace.excused], trace.kernel)
    if read:
        position = next(excused.position for excused in trace.excused if excused.change is read[0])
        refuse_change_in_place(read[0].name, position)


class Changes(NamedTuple):
    """What one run of a body did to Python's state."""

    all: list[Change]
    mattering: list[Change]  # those that are not to unread state


class _HeldList(NamedTuple):
    """A list that a variable held at an edge of a region."""

    variable: Variable
    held: list[Any]
    items: list[Any]  # that it had then


class Region:
    """A run-time loop or branch that is being traced.

    If it is in a generator and yields, the bodies of the loops that take the items run inside it too. Their variables
    then count as its own.
    """

    def __init__(self, statement: Statement) -> None:
        self.trace = current()
        self.build = self.trace.build  # for the region's own op, in the block around it
        self.statement = statement
        self.frame = user_frame()
        self.consumers = self._find_consumers()
        statements = [statement, *(consumer.statement for consumer in self.consumers)]
        self.variables = [variable for each in statements for variable in each.variables()]
        self._mentions = [function for each in statements for function in each.mentions]
        self._lists: list[_HeldList] = []
        self._shared: set[Variable] = set()  # those whose lists something else holds too

    def _find_consumers(self) -> list[Consumer]:
        """The statements through which what this one yields passes, from the nearest outwards."""
        found = []
        frame, statement = self.frame, self.statement
        while statement.yields:
            consumer = self.trace.consumers.get(frame)
            if consumer is None or frame.f_back is not consumer.resumer:
                refuse(
                    "a generator that yields inside a run-time loop or branch must be used directly by a `for` "
                    "statement or a `yield from`"
                )
            if consumer.statement.going:
                refuse(
                    "a `for` statement with a `break` cannot take its items from a generator that yields inside a "
                    "run-time loop or branch; put the `break` in the generator"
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

    def start_watch(self) -> None:
        """Takes a snapshot of all that the body can reach, but for its own variables."""
        cells = [variable.cell for variable in self.variables]
        generators = [consumer.generator for consumer in self.consumers]
        snapshot = Snapshot(ignored=[*cells, *generators])
        snapshot.add_frame(self.frame)
        for consumer in self.consumers:
            snapshot.add_frame(consumer.frame)
        held = [(variable.name, variable.get()) for variable in self.variables]
        mentioned = [("", function) for function in self._mentions]
        snapshot.add(held + mentioned)
        self.trace.snapshots.append(snapshot)

    def end_watch(self) -> Changes:
        """Returns what has changed since `start_watch`.

        A body's second trace is only a check, so what it changes is undone.
        """
        trace = self.trace
        changes = trace.snapshots.pop().changes()
        mattering = changes_to_read_state(changes, trace.kernel)
        for change in changes:
            if trace.repeating or not change.is_fill:
                trace.excused.append(Excused(change, self.build.position))
        if trace.repeating:
            for change in changes:
                change.undo()
        return Changes(changes, mattering)

    def begin_body(self) -> None:
        """Starts to watch a body.

        One that is being traced again needs no watch of its own, since the loop that repeats it allows no change.
        """
        if not self.trace.repeating:
            self.start_watch()

    def end_body(self) -> None:
        """Refuses any change that the body made to Python's state, but for fills and changes to unread state.

        Those are noted. They are undone too, if this trace is to see what happens when the body does not run.
        """
        trace, position = self.trace, self.build.position
        self.check_finished()
        if trace.repeating:
            return
        number = trace.regions
        trace.regions += 1
        changes = self.end_watch()
        for change in changes.mattering:
            if not change.is_fill:
                refuse_change_in_place(change.name, position)
        if changes.mattering:
            trace.fills.append(Fill(number, changes.mattering[0].name, position))
        elif changes.all:
            trace.fills.append(Fill(number, changes.all[0].name, position, is_unread=True))
        if trace.undoes and trace.undoes(number):
            for change in changes.all:
                change.undo()

    def note_lists(self) -> None:
        """Notes the lists that the variables hold, and whether anything else holds them too.

        Call it wherever the variables' values flow into or out of the body, since lists are copied there.
        """
        for variable in self.variables:
            lists = [x for x in containers_of(variable.get()) if isinstance(x, list)]
            if lists:
                self._lists += [_HeldList(variable, held, list(held)) for held in lists]
                if _is_any_held_twice(lists, variable):
                    self._shared.add(variable)

    def fix_shared_lists(self, copied: Sequence[Variable]) -> None:
        """Forbids changes to the shared lists of these variables, and to their copies, since the two would part."""
        self.note_lists()
        for variable, held, items in self._lists:
            if variable in self._shared and variable in copied:
                self.trace.fixed_lists.append(FixedList(variable.name, self.build.position, held, items))


def _is_any_held_twice(lists: list[list[Any]], variable: Variable) -> bool:
    """Whether one of the variable's lists occurs in it twice, or can be reached without it."""
    tree = variable.get()
    variable.set(None)
    elsewhere = _snapshot_of_stack()
    variable.set(tree)
    return any(map(elsewhere.reaches, lists)) or len(set(map(id, lists))) < len(lists)


def _snapshot_of_stack() -> Snapshot:
    """A snapshot of all that the kernel, and the helpers that it is inside of, can reach."""
    snapshot = Snapshot()
    frame = inspect.currentframe()
    while frame is not None and frame is not current().root:
        if not is_internal(frame.f_code.co_filename):
            snapshot.add_frame(frame)
            snapshot.add(frame.f_locals.items())
        frame = frame.f_back
    return snapshot
