"""Launches on arrays of a new size, without preparing the call again.

Calls that differ only in sizes, strides and integers are a *family*. When one of those numbers first changes, the call
is prepared once more with a `Size` for it. That gives a *template*, which serves all the calls that pass its guards:
those for which the same kernels would have been chosen. It only works out the numbers that the launches need.

    family     static numbers  [.., 4096, 4096]
               templates       M in 129..2048  ->  M in 2049..4224  ->  ..

A template that fails a call knows which one served the last call that failed it in the same way, so few are tried.

A call's family is found by its fingerprint. But that takes longer than all the rest, so a caller may give a family a
*reader*, which tells its calls from others and reads only the numbers that vary.
"""

import itertools
import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from raddle.api.arguments import Described, View
from raddle.api.signature import Separation
from raddle.errors import PerformanceWarning
from raddle.language.reads import Reads
from raddle.locks import new_lock
from raddle.targets.nvidia.runtime.device import device
from raddle.targets.nvidia.runtime.launch import Launcher
from raddle.varying import Miss, Size, Trace

UNSERVED: Any = object()  # in place of a call's results, if it must be prepared in the usual way
_MOST_TEMPLATES = 256  # of one family
_MOST_FAMILIES = 256  # of one kernel or op
_MOST_COUNTED = 4096  # geometries whose calls are counted
_OFTEN = 200  # calls of one geometry, which then gets a launch of its own, since that is quicker still
_MOST_PROMOTED = 256  # of the counted geometries; many more would crowd each other out of the table of those launches

Numbers = tuple[int, ...]  # those of a call that vary in its family
Reader = Callable[[Sequence[Any]], tuple[Numbers, list[int]] | None]  # from the arguments, with their addresses


class Traced(NamedTuple):
    """What preparing a call has given, when its views had sizes that vary."""

    gpu: int
    reads: Reads
    launchers: list[Launcher]
    separation: Separation  # of the arrays that are written from the others
    layouts: tuple[Any, ...]  # numbers in nested tuples, such as the shapes of the arrays to allocate
    run: Callable[[Any, Sequence[Any], list[int]], Any]  # takes those, and the last two arguments of `Resizer.serve`


class _Template:
    """Serves the calls that pass the guards of one trace."""

    def __init__(self, trace: Trace, traced: Traced) -> None:
        self.traced, self.device = traced, device(traced.gpu)
        self.after: dict[Miss, _Template] = {}  # the one to try next
        # A map that is like another is copied from it, which is far quicker than to have the driver encode it.
        maps = [each for launcher in traced.launchers for each in launcher.varying_maps]
        originals = {each.key: each for each in maps}
        self._encoded = [*originals.values()]
        self._copied = [(each.bytes, originals[each.key].bytes) for each in maps if each is not originals[each.key]]
        varying: list[tuple[Any, Any]] = [pair for launcher in traced.launchers for pair in launcher.varying]
        varying += [(word, size) for each in self._encoded for word, size in each.numbers if isinstance(size, Size)]
        self._words, numbers = [word for word, _ in varying], tuple(size for _, size in varying)
        blocks = tuple(launcher.blocks for launcher in traced.launchers)
        self.compute = trace.function((numbers, blocks, traced.separation.numbers, traced.layouts))
        self._lock = new_lock()  # the launchers hold one call's numbers at a time
        self._written: Any = None

    def run(self, computed: Any, arguments: Sequence[Any], pointers: list[int]) -> Any:
        """Launches a call for which `compute` gave this. Every microsecond here counts."""
        numbers, blocks, of_separation, layouts = computed
        traced = self.traced
        if not traced.reads.unchanged() or not traced.separation.is_plain(of_separation, pointers):
            return UNSERVED
        if not self.device.is_current():
            if device(traced.gpu) is not self.device:
                return UNSERVED
            with self.device.current():
                return self.run(computed, arguments, pointers)
        with self._lock:
            if numbers != self._written:
                self._written = None
                for word, number in zip(self._words, numbers):
                    word.value = number
                for each in self._encoded:
                    each.encode()
                for copy, original in self._copied:
                    copy[:] = original
                self._written = numbers
            for launcher, count in zip(traced.launchers, blocks):
                launcher.blocks = count
            return traced.run(layouts, arguments, pointers)


class Family:
    """The templates of calls that differ only in their numbers.

    After calls with the numbers [130, 64, 130] and [131, 64, 131], places 0 and 2 vary, and 2 is the same as 0.
    A later call is admitted if its `static` numbers, here (64), are as `expected`, and if those that have `varied`, at
    places (0, 2), equal their `leaders`, here the first of them twice.
    """

    def __init__(self, first: list[int], varying: Sequence[int] = ()) -> None:
        """`first` has the numbers of the first call, and `varying` the places of those that have differed since."""
        self.first, self.varying = first, varying
        self.templates: list[_Template] = []
        self.can_be_traced = True
        # Numbers that have always been equal, as the lengths of keys and values are, share one size.
        self.same_as: dict[int, int] = {}  # for each place, its leader's position among those that vary
        self.leaders = _picker([])
        self.varied = _picker(varying)
        self.static = _picker([place for place in range(len(first)) if place not in varying])
        self.expected = self.static(first)

    def widened(self, numbers: list[int]) -> "Family":
        """This family if its numbers may be these, and otherwise one in which they may."""
        if self.admits(numbers):
            return self
        differing = {place for place, number in enumerate(numbers) if number != self.first[place]}
        family = Family(self.first, sorted({*self.varying, *differing}))
        leaders: dict[Hashable, int] = {}
        for position, place in enumerate(family.varying):
            history = self.first[place], self.same_as.get(place), numbers[place]
            family.same_as[place] = leaders.setdefault(history, position)
        family.leaders = _picker([*family.same_as.values()])
        return family

    def admits(self, numbers: list[int]) -> bool:
        """Whether just those of the numbers differ that have before, and those that were equal still are."""
        varied = self.varied(numbers)
        return self.static(numbers) == self.expected and varied == self.leaders(varied)

    def find(self, numbers: Numbers) -> tuple[_Template, Any] | None:
        """The template whose guards these numbers pass, with what it computes of them."""
        template, tried = self.templates[0], 0
        while type(computed := template.compute(numbers)) is Miss:
            following = template.after.get(computed)
            if following is None or (tried := tried + 1) > len(self.templates):
                return self._search(numbers, template, computed)
            template = following
        return template, computed

    def _search(self, numbers: Numbers, failed: _Template, miss: Miss) -> tuple[_Template, Any] | None:
        """Tries every template, and tells the one that has failed which served."""
        for template in self.templates:
            if type(computed := template.compute(numbers)) is not Miss:
                failed.after.setdefault(miss, template)
                return template, computed
        return None


def _picker(places: Sequence[int]) -> Callable[[Sequence[int]], Numbers]:
    """A function that picks these entries of a list, as a tuple."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda numbers: tuple([numbers[place] for place in places])


class Resizer:
    """The families of one kernel or op.

    A call is known by its `geometry`, as `fingerprint` gives that, by some integers, and by the `rest`, which is
    whatever else its preparation depends on.
    """

    def __init__(self) -> None:
        self._families: dict[Hashable, Family] = {}
        self._readers: dict[Hashable, dict[Family, Reader]] = {}
        self._counts: dict[Hashable, int] = {}
        self._promoted = 0

    def serve(
        self, geometry: list[Any], integers: list[int], rest: Hashable, arguments: Sequence[Any], pointers: list[int]
    ) -> Any:
        """Makes a call by a template and returns its results, or else `UNSERVED`."""
        kind, numbers = _parted(geometry, integers)
        family = self._families.get((kind, rest))
        if family is None or not family.templates or not family.admits(numbers):
            return UNSERVED
        return self.serve_read((family, family.varied(numbers)), arguments, pointers)

    def add_reader(self, rest: Hashable, family: Family, reader: Reader) -> None:
        """Has `read` try this reader on the calls that have this `rest`."""
        current = {*self._families.values()}
        others = {each: known for each, known in self._readers.get(rest, {}).items() if each in current}
        self._readers[rest] = others | {family: reader}

    def read(self, rest: Hashable, inputs: Sequence[Any]) -> tuple[tuple[Family, Numbers], list[int]] | None:
        """If a reader knows these inputs, gives a key that stands for their geometry, and their addresses."""
        if readers := self._readers.get(rest):
            for family, reader in readers.items():
                if found := reader(inputs):
                    numbers, pointers = found
                    return ((family, numbers), pointers) if numbers == family.leaders(numbers) else None
        return None

    def serve_read(self, key: tuple[Family, Numbers], arguments: Sequence[Any], pointers: list[int]) -> Any:
        """Does what `serve` does, given what `read` has found."""
        family, numbers = key
        found = family.find(numbers)
        if found is None:
            return UNSERVED
        count = self._counts.get(key, 0)
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
            self._promoted = 0
        self._counts[key] = count + 1
        if count >= _OFTEN and self._promoted < _MOST_PROMOTED:
            self._counts[key] = 0
            self._promoted += 1
            return UNSERVED
        template, computed = found
        return template.run(computed, arguments, pointers)

    def learn(
        self,
        geometry: list[Any],
        integers: list[int],
        rest: Hashable,
        described: Sequence[Described],
        prepare: Callable[[list[Any], list[Any]], Traced | None],
    ) -> Family:
        """Notes a call that has been prepared in the usual way. If it is of a new size, it makes a template for it.

        `prepare` does the same again, given the descriptions and the integers with sizes that vary. It returns the
        call's family.
        """
        kind, numbers = _parted(geometry, integers)
        if len(self._families) >= _MOST_FAMILIES:
            self._families.clear()
            self._readers.clear()
        family = self._families[kind, rest] = self._families.get((kind, rest), Family(numbers)).widened(numbers)
        if not family.varying or not family.can_be_traced or len(family.templates) >= _MOST_TEMPLATES:
            return family
        found = family.find(family.varied(numbers)) if family.templates else None
        if found and found[0].traced.reads.unchanged():
            return family
        trace = Trace()
        sizes: list[int | Size] = list(numbers)
        for place, leader in family.same_as.items():
            sizes[place] = trace.size(f"n[{leader}]", numbers[place])
        remaining = iter(sizes)
        views = [_with_sizes(x, remaining) if isinstance(x, View) else x for x in described]
        try:
            traced = prepare(views, list(remaining))
        except Exception as error:  # the same call has just succeeded, so some code takes no `Size` for an integer
            traced = None
            _report(error)
        if traced is None:
            family.can_be_traced = False
        elif found:  # a Python value that the kernels read has changed, so the other templates are outdated
            family.templates = [_Template(trace, traced)]
        else:
            family.templates.append(_Template(trace, traced))
        return family


def _report(error: Exception) -> None:
    """Warns that a call could not be traced. It has been prepared already, so it need not fail."""
    reason = f"each new size of this call is prepared afresh, which is a fault in Raddle: {error}"
    warnings.warn(reason, PerformanceWarning, stacklevel=1)


def _parted(geometry: list[Any], integers: list[int]) -> tuple[Hashable, list[int]]:
    """A geometry with the number of axes for each shape and strides; and the numbers of those, with the integers."""
    kind = []
    numbers: list[int] = []
    for entry in geometry:
        if isinstance(entry, tuple):
            numbers += entry
            kind.append(len(entry))
        else:
            kind.append(entry)
    return tuple(kind), numbers + integers


def _with_sizes(view: View, numbers: Any) -> View:
    """The view with the next of these numbers as its shape, and the next as its strides."""
    shape, strides = (tuple(itertools.islice(numbers, len(view.shape))) for _ in range(2))
    if view.library == "cupy":  # whose strides count bytes
        if any(stride % view.dtype.itemsize for stride in strides):  # this leaves a guard
            raise AssertionError("`describe` has refused such strides")
        strides = tuple(stride // view.dtype.itemsize for stride in strides)
    return replace(view, shape=shape, strides=strides)
