"""Finds the boundaries in a packed batch, and puts them into the masks' rules.

`DataCollatorWithFlattening` has three forms for them. All become `sequences`, a number for each token:

    position_ids    0 1 2 0 1
    cu_seq_lens_q   0     3   5
    seq_idx         0 0 0 1 1     which is `sequences` already
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from raddle.compat.transformers._devices import is_readable, refuse_if
from raddle.compat.transformers._layout import Extent, Layout, layout_of, starts
from raddle.compat.transformers._rules import Rule, both, rule_of, with_rule


@dataclass
class Packed:
    """A call of a model on a packed batch."""

    sequences: Any
    configs: tuple[Any, ...]  # those whose masks are for these tokens, and not for an image's
    ends: Any = None  # the same as offsets, if the caller gave those and they need no reading
    is_masked: bool = False  # whether a mask has had the boundaries put in


class _Current(threading.local):
    """The packed call that this thread is in, if any."""

    def __init__(self) -> None:
        self.call: Packed | None = None  # torch.compile cannot guard a class's default that the call replaces


current = _Current()


def real_tokens(keywords: dict[str, Any], tokens: Any) -> Any:
    """Returns whether each token is no padding, or None if there is no `attention_mask` of [batch, length] to say."""
    mask = keywords.get("attention_mask")
    batch, length = tokens.shape[:2]
    if mask is None or getattr(mask, "ndim", None) != 2 or len(mask) != batch or mask.shape[1] < length:
        return None
    return mask[:, -length:].to(tokens.device) != 0


def from_keywords(keywords: dict[str, Any], tokens: Any, real: Any = None) -> Any:
    """Returns the `sequences` that `cu_seq_lens_q` or `seq_idx` give, or None.

    `tokens` is [batch, length, ...]. `real` is what `real_tokens` returns.
    """
    batch, length = tokens.shape[:2]
    ends, numbers = keywords.get("cu_seq_lens_q"), keywords.get("seq_idx")
    if ends is not None:
        if is_readable(ends):
            _check_ends(ends, keywords.get("cu_seq_lens_k"), batch * length)
        ends = ends.to(tokens.device)
        places = torch.arange(batch * length, device=tokens.device)
        sequences = torch.searchsorted(ends[1:], places, right=True).view(batch, length)
        return sequences if real is None else _with_padding(sequences, ends, real)
    if numbers is None:
        return None
    if numbers.shape != (batch, length):
        raise ValueError(f"seq_idx must have the tokens' shape {(batch, length)}, not {tuple(numbers.shape)}")
    return starts(numbers.to(tokens.device)).cumsum(1)


def _with_padding(counting_all: Any, ends: Any, real: Any) -> Any:
    """Returns the `sequences` of a padded batch. The last of the `ends` shows whether they count the padding.

    FlashAttention's do not. Padding then joins the sequence before it, or at the start of a row the one after it.
    """
    real_so_far = real.flatten().cumsum(0).view(real.shape)
    first_of_row = real_so_far[:, :1] - real[:, :1].long()
    place_among_real = torch.maximum(real_so_far - 1, first_of_row)
    counting_real = torch.searchsorted(ends[1:], place_among_real, right=True)
    counts_all = ends[-1] == real.numel()
    counts_real = ends[-1] == real.sum()
    message = "cu_seq_lens_q of packed sequences with padding must end at the count of real tokens, or of all tokens"
    refuse_if(~counts_all & ~counts_real & real & (counting_real != counting_all), message)
    return torch.where(counts_all, counting_all, counting_real)


def _check_ends(ends: Any, key_ends: Any, tokens: int) -> None:
    """Refuses ends that do not cut so many tokens into sequences, or that differ for the keys.

    Tokens after the last end are padding, and count as one more sequence.
    """
    listed = ends.tolist()
    if ends.ndim != 1 or listed[:1] != [0] or listed != sorted(listed) or listed[-1] > tokens:
        raise ValueError(f"cu_seq_lens_q must rise from 0 to at most the {tokens} tokens, but it is {listed}")
    if key_ends is not None and key_ends.tolist() != listed:
        raise NotImplementedError("Raddle does not support a cu_seq_lens_k that differs from cu_seq_lens_q")


def given_ends(keywords: dict[str, Any], tokens: Any) -> Any:
    """Returns offsets for all the tokens of one row with no padding, if `cu_seq_lens_q` has its boundaries; or None."""
    ends = keywords.get("cu_seq_lens_q")
    if ends is None or tokens.shape[0] != 1 or keywords.get("attention_mask") is not None:
        return None
    inner = ends[1:].to(tokens.device)
    return torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), tokens.shape[1])])


def ends_of(sequences: Any) -> Any:
    """Returns the offsets that the caller gave, if these are the `sequences` of the current call; or else None."""
    call = current.call
    return call.ends if call is not None and sequences is call.sequences else None


def refuse(sequences: Any, model: str, reason: str) -> None:
    """Raises an error if the batch is packed."""
    refuse_if(starts(sequences), f"{model} cannot keep packed sequences apart, since {reason}; pad them instead")


def layout_from_keywords(query: Any, key: Any, causal: bool, keywords: dict[str, Any]) -> Layout | None:
    """Returns the layout for an attention layer that is given boundaries but no mask, or None if there are none."""
    ends, numbers = keywords.get("cu_seq_lens_q"), keywords.get("seq_idx")
    if ends is None and numbers is None:
        return None
    tokens = query.transpose(1, 2)
    if not causal and _are_for_other_tokens(ends, numbers, tokens):
        return None
    sequences = from_keywords(keywords, tokens)
    if is_readable(sequences) and not starts(sequences).any():
        return None
    if key.shape[2] != query.shape[2]:
        raise NotImplementedError("Raddle does not support packed sequences with more or fewer keys than queries")
    extent = Extent(query.shape[0], query.shape[2], key.shape[2])
    return layout_of(Rule(causal, sequences=sequences), extent, None, query.device, given_ends(keywords, tokens))


def _are_for_other_tokens(ends: Any, numbers: Any, tokens: Any) -> Any:
    """Whether boundaries do not fit these tokens. A model hands the text's to its vision and audio layers too."""
    if ends is not None:
        return is_readable(ends) and ends[-1] != len(tokens) * tokens.shape[1]
    return numbers.shape != tokens.shape[:2]


def separating(masking: Any, make_mask: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that makes masks, so that during a packed call each token sees only its own sequence.

    `masking` is `transformers.masking_utils`.
    """

    def separated_mask(*arguments: Any, **keywords: Any) -> Any:
        call = current.call
        if call is None or not _is_for(call, keywords):
            return make_mask(*arguments, **keywords)
        _check_chunks(keywords)
        call.is_masked = True
        unpacked = keywords["mask_function"]
        spare = keywords["kv_length"] - keywords["q_length"]  # a static cache has room for later tokens
        sequences = torch.nn.functional.pad(call.sequences, (0, spare), value=-1)

        def is_seen(batch: Any, head: Any, query: Any, key: Any) -> Any:
            return unpacked(batch, head, query, key) & (sequences[batch, query] == sequences[batch, key])

        changes = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        separated = with_rule(is_seen, both(rule_of(masking, unpacked), Rule(sequences=call.sequences)))
        return make_mask(*arguments, **{**keywords, **changes, "mask_function": separated})

    return separated_mask


def _is_for(call: Packed, keywords: dict[str, Any]) -> bool:
    """Whether a mask is that of the call's tokens."""
    if not any(keywords.get("config") is config for config in call.configs):
        return False
    shape = keywords["batch_size"], keywords["q_length"]
    return bool(shape == call.sequences.shape and keywords["kv_length"] >= keywords["q_length"])


def _check_chunks(keywords: dict[str, Any]) -> None:
    """Refuses a mask for chunked attention whose chunks would not start anew with each sequence.

    They do only if transformers has seen the boundaries itself, and then it does not allow the mask to be skipped.
    """
    chunk = getattr(keywords["config"], "attention_chunk_size", None)
    has_several_chunks = chunk and chunk == keywords.get("local_size") and chunk < keywords["q_length"]
    if has_several_chunks and keywords.get("allow_is_causal_skip"):
        raise NotImplementedError("packed sequences under chunked attention need position_ids and use_cache=False")
