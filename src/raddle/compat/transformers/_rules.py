"""Finds out what one of transformers' mask functions hides, without calling it.

transformers composes a mask function from a few parts, such as `and_masks(sliding_window_overlay(8), causal)`. The
functions that make those parts are wrapped, so that each part carries its `Rule`. A function with any other part in it
has no rule, and becomes a dense mask.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

MaskFunction = Callable[..., Any]  # of the indices of the batch, the head, the query and the key


class Rule(NamedTuple):
    """The conditions under which a query sees a key. All of them must hold."""

    causal: bool = False
    left: int | None = None  # how many keys a query sees before its own
    right: int | None = None  # and after
    chunk: int | None = None  # both lie in one chunk of so many tokens
    first_chunk: Any = None  # [batch]: where the chunks begin
    sequences: Any = None  # [batch, length]: both have the same number. The numbers never fall along a row
    positions: Any = None  # [batch, length]: what the other conditions take for the tokens' indices


class Known:
    """A mask function whose rule is known."""

    def __init__(self, function: MaskFunction, rule: Rule) -> None:
        self.function, self.rule = function, rule

    def __call__(self, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return self.function(batch, head, query, key)


def rule_of(masking: Any, function: MaskFunction) -> Rule | None:
    """Returns a mask function's rule, or None if it is not known. `masking` is `transformers.masking_utils`."""
    if function is masking.causal_mask_function:
        return Rule(causal=True)
    if function is masking.bidirectional_mask_function:
        return Rule()
    return function.rule if isinstance(function, Known) else None


def with_rule(function: MaskFunction, rule: Rule | None) -> MaskFunction:
    """Returns a mask function that carries this rule, if there is one."""
    return function if rule is None else Known(function, rule)


def both(first: Rule | None, second: Rule | None) -> Rule | None:
    """Returns the rule that two rules make together, or None if one is unknown or no rule can say it."""
    if first is None or second is None or second.positions is not None:
        return None
    if second.chunk is not None and (first.chunk is not None or first.positions is not None):
        return None
    chunked = first if second.chunk is None else second
    return Rule(
        causal=first.causal or second.causal,
        left=_nearer(first.left, second.left),
        right=_nearer(first.right, second.right),
        chunk=chunked.chunk,
        first_chunk=chunked.first_chunk,
        sequences=finer(first.sequences, second.sequences),
        positions=first.positions,
    )


def _nearer(first: int | None, second: int | None) -> int | None:
    """Returns the lower of two limits. None is no limit."""
    if first is None or second is None:
        return second if first is None else first
    return min(first, second)


def finer(first: Any, second: Any) -> Any:
    """Returns numbers that change wherever either's do. Each is None, or has numbers that never fall along a row."""
    if first is None or second is None:
        return second if first is None else first
    return first + second


def replacements(masking: Any) -> list[tuple[str, Callable[[Any], Any]]]:
    """Returns the names of the functions in `masking` that make parts of masks, each with its wrapper."""

    def of_all(*functions: MaskFunction) -> Rule | None:
        rule = rule_of(masking, functions[0]) if functions else None
        for function in functions[1:]:
            rule = both(rule, rule_of(masking, function))
        return rule

    def by_position(mask_function: MaskFunction, position_ids: Any) -> Rule | None:
        rule = rule_of(masking, mask_function)
        if rule is None or rule.sequences is not None or rule.positions is not None:
            return None
        return rule._replace(positions=position_ids)

    rules: dict[str, Callable[..., Rule | None]] = {  # each takes what the function of that name does
        "and_masks": of_all,
        "sliding_window_overlay": lambda sliding_window: Rule(left=sliding_window - 1),
        "sliding_window_bidirectional_overlay": lambda sliding_window: Rule(left=sliding_window, right=sliding_window),
        "chunked_overlay": lambda chunk_size, left_padding: Rule(chunk=chunk_size, first_chunk=left_padding),
        "packed_sequence_mask_function": lambda packed_sequence_mask: Rule(sequences=packed_sequence_mask),
        "remap_positions_for_packed_sequence": by_position,
    }
    return [(name, functools.partial(_noting, rule)) for name, rule in rules.items() if hasattr(masking, name)]


def _noting(make_rule: Callable[..., Rule | None], make_function: Callable[..., MaskFunction]) -> Any:
    """Wraps a maker of mask functions, so that they carry their rules."""

    def make_known(*arguments: Any, **keywords: Any) -> MaskFunction:
        return with_rule(make_function(*arguments, **keywords), make_rule(*arguments, **keywords))

    return make_known
