"""Reads the boundaries of a packed batch from `position_ids`, and makes `position_ids` from boundaries.

Not all positions that fail to count up mean packing. `boundaries` sorts each row into one of these kinds:

    rising      0 1 2 7 8 9    one sequence
    packed      0 1 2 0 1 2    counts up in ones, and goes back to its lowest position
    stalled     0 0 1 2 3 4    the same, but never goes back: either one-token sequences or a shared position
    irregular   0 1 2 0 1 1    goes back, and does something else too
"""

import inspect
import re
import warnings
from typing import Any, NamedTuple

import torch

from raddle.compat.transformers._devices import is_readable, may_hold, refuse_if
from raddle.compat.transformers._layers import CACHES, is_model, layer_of

_TABLE = re.compile(r"(^|\.)(wpe|embed_positions|pos(ition)?s?_(emb|embed|embeddings?))$")  # of absolute positions
_ADVICE = "give cu_seq_lens_q or seq_idx for packed sequences, or an attention_mask for one sequence"


class Counting(NamedTuple):
    """How a model treats positions."""

    is_decoder: bool = False
    takes_positions: bool = False  # whether a caller can give it the text's `position_ids`
    padding_id: int | None = None  # RoBERTa's kind counts on from this, and leaves out the tokens that equal it
    own_table: str | None = None  # the name of its table of absolute positions, if no caller can index that


def counting_of(model: Any) -> Counting:
    """Finds out from a model's code how it treats positions."""
    config, modules = model.config, dict(model.named_modules())
    is_decoder = getattr(_text_config(config), "is_decoder", True) and any(
        "create_causal_mask" in layer_of(module).words for module in modules.values()
    )
    if not _takes_positions(model):
        is_innermost = not any(is_model(module) for module in modules.values() if module is not model)
        return Counting(is_decoder, own_table=next(filter(_TABLE.search, modules), None) if is_innermost else None)
    if _text_config(config) is not config:  # it may place images among the text, so its text model is given them
        return Counting(is_decoder)
    skipping = [x for x in modules.values() if "create_position_ids_from_input_ids" in layer_of(x).words]
    padding_ids = [x.padding_idx for x in skipping if getattr(x, "padding_idx", None) is not None]
    return Counting(is_decoder, True, padding_ids[0] if padding_ids else None)


def _text_config(config: Any) -> Any:
    """Returns the config of a model's text, or None if it has several."""
    try:
        return config.get_text_config()
    except ValueError:
        return None


def _takes_positions(model: Any) -> bool:
    """Whether a model's `forward` takes `position_ids`, or has keywords to hand to an inherited one that does."""
    for kind in type(model).__mro__:
        if "forward" in vars(kind):
            parameters = inspect.signature(vars(kind)["forward"]).parameters
            if "position_ids" in parameters:
                return True
            if not any(x.kind == x.VAR_KEYWORD for x in parameters.values()):
                break
    return False


def counting(model: Any) -> Counting:
    """Returns what `counting_of` found when the model loaded, since that is slow and torch.compile cannot follow it."""
    if hasattr(model, "_raddle_counting") or torch.compiler.is_compiling():
        return Counting(*getattr(model, "_raddle_counting", ()))
    return counting_of(model)


def boundaries(model: Any, given: dict[str, Any], tokens: Any) -> Any:
    """Returns whether each token begins another sequence, going by a call's `position_ids`, or None if none does."""
    positions = given["position_ids"]
    if positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]  # the text's, before three for the axes of a video
    if positions.shape not in ((1, tokens.shape[1]), tokens.shape[:2]):
        return None
    steps = positions.diff()
    if not may_hold(steps < 1):
        return None
    breaks, is_lowest = steps != 1, positions[:, 1:] == positions.amin(1, keepdim=True)
    is_regular, goes_back = (is_lowest | ~breaks).all(1, keepdim=True), (steps < 0).any(1, keepdim=True)
    is_packed, is_irregular = is_regular & goes_back, ~is_regular & goes_back
    is_stalled = is_regular & ~goes_back & breaks.any(1, keepdim=True)
    if may_hold(is_stalled | is_irregular):
        if _is_cut_by_transformers(model, given):
            is_packed = is_packed | is_stalled | is_irregular
        else:
            starts_again = (steps < 0) & (positions[:, 1:] == positions[:, :1])
            message = f"these position_ids start again, but are not those of packed sequences; {_ADVICE}"
            refuse_if(is_irregular & starts_again, message)
            is_packed = is_packed | (is_stalled & _labels_agree(given.get("labels"), breaks, tokens))
            if is_readable(is_packed) and ((is_stalled | is_irregular) & ~is_packed).any():
                message = f"position_ids that do not rise are taken for one sequence here; to be clear, {_ADVICE}"
                warnings.warn(message, stacklevel=1)
    return torch.nn.functional.pad(breaks & is_packed, (1, 0)).to(tokens.device).expand(tokens.shape[:2])


def _is_cut_by_transformers(model: Any, given: dict[str, Any]) -> bool:
    """Whether transformers cuts attention wherever positions do not rise by one: in a decoder with no cache."""
    if any(given.get(name) is not None for name in CACHES) or not counting(model).is_decoder:
        return False
    use_cache = given.get("use_cache")
    if use_cache is None:
        use_cache = getattr(_text_config(model.config), "use_cache", False)
    return bool(not use_cache or (model.training and model.is_gradient_checkpointing))


def _labels_agree(labels: Any, breaks: Any, tokens: Any) -> Any:
    """Returns whether each row has a negative label after every break, as the collator's rows do."""
    if not torch.is_tensor(labels) or labels.shape != tokens.shape[:2]:
        return False
    return (~breaks | (labels[:, 1:].to(breaks.device) < 0)).all(1, keepdim=True)


def made(starts: Any, real: Any, input_ids: Any, padding_id: int | None) -> Any:
    """Returns the positions that each sequence would have alone. `real` is false at padding, or is None."""
    counted = torch.ones_like(starts) if real is None else real
    if padding_id is not None and input_ids is not None:
        counted = counted & (input_ids != padding_id)
    in_row = counted.cumsum(1) - counted.long()  # the count of tokens before each
    in_sequence = in_row - (in_row * starts).cummax(1).values
    if padding_id is None:
        return in_sequence * counted
    return padding_id + (in_sequence + 1) * counted
