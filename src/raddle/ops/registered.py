"""One op as one of torch's custom ops."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from raddle.language.reads import Reads
from raddle.ops import tangents
from raddle.ops.fakes import absent
from raddle.ops.registry import Op
from raddle.ops.schemas import form_of, reads_by_name


class Registered:
    """An op that is registered with torch. Call it with a dict of the op's arguments, by name.

    "Options" here are the op's own arguments, and `given` those of the custom op, in the order of its schema.
    """

    def __init__(
        self,
        name: str,
        op: Op,
        fakes: Callable[[Any], list[Any]],
        results: int,
        names: Sequence[str],
        written: tuple[str, ...] = (),
    ) -> None:
        """Registers `raddle::name`, which has so many results, and updates the `written` parameters in place.

        Its schema has those of the op's parameters that `names` lists, in that order.
        """
        self.name, self.op, self.results, self.written = f"raddle::{name}", op, results, written
        self._fakes = fakes
        parameters = [op._parameters[each] for each in names]
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self.forms = {each.name: form_of(each, is_written=each.name in written) for each in parameters}

        declarations: list[str] = []
        self._places: dict[str, slice] = {}  # of each option's parts in the schema
        for option, form in self.forms.items():
            self._places[option] = slice(len(declarations), len(declarations) + len(form.declarations))
            declarations += form.declarations
        self._named_places = [self._places[option].start for option, form in self.forms.items() if form.is_named]
        schema = f"({', '.join(declarations)}) -> ({', '.join(['Tensor'] * results)})"

        self.definition = torch.library.custom_op(self.name, self._run, mutates_args=written, schema=schema)
        self.definition.register_fake(self._fake)
        self.custom = getattr(torch.ops.raddle, name).default

    def __call__(self, options: dict[str, Any]) -> Any:
        """Calls the custom op. Options that are left out have their defaults."""
        options = self.defaults | options
        return self.custom(*[x for name, form in self.forms.items() for x in form.encode(options[name])])

    def decoded(self, given: Sequence[Any]) -> dict[str, Any]:
        """Returns the op's options. Torch leaves out the custom op's last arguments if they have their defaults."""
        options = dict(self.defaults)
        padded = [*given, None]  # torch may leave out the second part of an option alone
        for name, place in self._places.items():
            if place.start >= len(given):
                break
            options[name] = self.forms[name].decode(*padded[place])
        return options

    def reads(self, given: Sequence[Any]) -> list[Reads]:
        """Returns the Python values that each function among the arguments reads. None of those may be left out."""
        found = [reads_by_name(given[place]) for place in self._named_places]
        return [reads for reads in found if reads is not None]

    def _run(self, *given: Any) -> Any:
        """Implements the custom op."""
        tangents.refuse(self.name, given)
        options = self.decoded(given)
        with torch.no_grad():
            returned = self.op._eagerly((), options)
        returned = returned if isinstance(returned, tuple) else (returned,)
        # A custom op must return neither None nor one of its inputs, such as `out` or a state that it has updated.
        state, out = options.get("state"), options.get("out")
        results = [absent(given[0]) if x is None or x is state or x is out else x for x in returned]
        while len(results) < self.results:
            results.append(absent(given[0]))
        return self._as_returned(results)

    def _fake(self, *given: Any) -> Any:
        """Stands in for `_run` while torch.compile traces."""
        tangents.refuse_fake(self.name, given)
        return self._as_returned(self._fakes(SimpleNamespace(**self.decoded(given))))

    def _as_returned(self, results: list[Any]) -> Any:
        """Returns several results as a tuple, and a single one alone."""
        return tuple(results) if self.results > 1 else results[0]
