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

    is_decoder: bool = False  # whether it makes a causal mask
    takes_positions: bool = False  # whether a caller can give it the text's `position_ids`
    padding_id: int | None = None  # RoBERTa's kind counts on from this, and leaves out the tokens that equal it
    own_table: str | None = None  # the name of its table of absolute positions, if no caller can index that


def counting_of(model: Any) -> Counting:
    """Finds out from a model's code how it treats positions."""
    text_config = _text_config(model.config)
    is_decoder = getattr(text_config, "is_decoder", True) and _makes_causal_mask(model)
    if not _takes_positions(model):
        return Counting(is_decoder, own_table=_own_table(model))
    if text_config is not model.config:  # it may place images among the text, so its text model is given them
        return Counting(is_decoder)
    return Counting(is_decoder, takes_positions=True, padding_id=_padding_id(model))


def _makes_causal_mask(model: Any) -> bool:
    """Whether any of a model's code asks transformers for a causal mask."""
    return any("create_causal_mask" in layer_of(module).words for module in model.modules())


def _own_table(model: Any) -> str | None:
    """Returns the name of a model's table of absolute positions, or None. A model inside it answers for itself."""
    if any(is_model(module) for module in model.modules() if module is not model):
        return None
    return next((name for name, _ in model.named_modules() if _TABLE.search(name)), None)


def _padding_id(model: Any) -> Any:
    """Returns the padding token's number, if the model counts its positions on from that, as RoBERTa does."""
    for module in model.modules():
        skips_padding = "create_position_ids_from_input_ids" in layer_of(module).words
        if skips_padding and getattr(module, "padding_idx", None) is not None:
            return module.padding_idx
    return None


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

    # For each token but the first:
    breaks = steps != 1
    is_lowest = positions[:, 1:] == positions.amin(1, keepdim=True)
    # For each row:
    is_regular = (is_lowest | ~breaks).all(1, keepdim=True)
    goes_back = (steps < 0).any(1, keepdim=True)
    is_packed = is_regular & goes_back
    is_stalled = is_regular & ~goes_back & breaks.any(1, keepdim=True)
    is_irregular = ~is_regular & goes_back

    is_doubtful = is_stalled | is_irregular
    if may_hold(is_doubtful):
        if _is_cut_by_transformers(model, given):
            is_packed = is_packed | is_doubtful
        else:
            starts_again = (steps < 0) & (positions[:, 1:] == positions[:, :1])
            message = f"these position_ids start again, but are not those of packed sequences; {_ADVICE}"
            refuse_if(is_irregular & starts_again, message)
            is_packed = is_packed | (is_stalled & _labels_agree(given.get("labels"), breaks, tokens))
            if is_readable(is_packed) and (is_doubtful & ~is_packed).any():
                message = f"position_ids that do not rise are taken for one sequence here; to be clear, {_ADVICE}"
                warnings.warn(message, stacklevel=1)
    starts = torch.nn.functional.pad(breaks & is_packed, (1, 0))
    return starts.to(tokens.device).expand(tokens.shape[:2])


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
    before_sequence = in_row.masked_fill(~starts, 0).cummax(1).values  # the same, at the start of each one's sequence
    in_sequence = in_row - before_sequence
    if padding_id is None:
        return in_sequence.masked_fill(~counted, 0)
    return padding_id + (in_sequence + 1).masked_fill(~counted, 0)
