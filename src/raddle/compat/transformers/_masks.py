"""The masks that a model hands to its layers, in place of dense ones.

A model's code may do anything with a mask, so a `LazyMask` is a boolean tensor of [batch, 1, queries, keys] to all that
look at it. But it holds only a `Layout`, which Raddle's attention takes. Its elements are made if something reads them.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from raddle.compat.transformers import _packing
from raddle.compat.transformers._layout import Extent, Layout, dense, layout_of
from raddle.compat.transformers._rules import rule_of
from raddle.errors import PerformanceWarning

# The methods and attributes of a tensor that do not depend on its elements. torch.compile asks its inputs for most.
_METHODS = ("dim", "get_device", "size", "numel", "__len__", "stride", "storage_offset", "untyped_storage", "_is_view")
_METHODS_OF_TYPE = ("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "element_size")
_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "grad_fn", "is_leaf", "_base")
_ATTRIBUTES_OF_KIND = ("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_quantized", "is_mkldnn")
_NEED_NO_ELEMENTS = (
    *[getattr(torch.Tensor, name) for name in (*_METHODS, *_METHODS_OF_TYPE)],
    *[getattr(torch.Tensor, name).__get__ for name in (*_ATTRIBUTES, *_ATTRIBUTES_OF_KIND)],
)


class LazyMask(torch.Tensor):  # type: ignore[misc]
    """A boolean mask whose elements are made when they are first needed."""

    described: Layout
    blank: Any  # a plain tensor of the same shape, with one byte for all its elements
    elements: Any  # None until then. They may be changed in place, so from then on they count and the layout does not
    whole: Any  # the mask whose last queries this one has, and whose elements it shares; or None

    def has_elements(self) -> bool:
        """Whether they have been made."""
        return self.elements is not None or (self.whole is not None and self.whole.has_elements())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """Runs one of torch's functions or a tensor's methods, on the elements if it needs them."""
        keywords = keywords or {}
        if function in _NEED_NO_ELEMENTS:
            return function(arguments[0].blank, *arguments[1:], **keywords)
        return function(*_with_elements(arguments), **{name: _with_elements(x) for name, x in keywords.items()})

    def __getitem__(self, index: Any) -> Any:
        """Indexes the mask as any tensor. To take only its last queries makes no elements."""
        batch, _, queries, keys = self.shape
        kept = _last_queries(index, queries)
        if self.has_elements() or not kept:
            return _with_elements(self)[_with_elements(index)]
        if kept == queries:
            return self
        return lazy_mask(self.described.of_last(kept), (batch, 1, kept, keys), self.device, whole=self)

    def contiguous(self, *arguments: Any, **keywords: Any) -> Any:
        """Returns the mask itself, while it has no elements to lay out."""
        return _with_elements(self).contiguous(*arguments, **keywords) if self.has_elements() else self

    def detach(self) -> Any:
        """Returns the mask itself, since booleans have no gradients."""
        return self

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """Converts the mask as any tensor. A move to another device makes no elements."""
        example = torch.empty(0, dtype=torch.bool, device=self.device).to(*arguments, **keywords)
        if self.has_elements() or example.dtype != torch.bool:
            return _with_elements(self).to(*arguments, **keywords)
        return lazy_mask(self.described.to(example.device), self.shape, example.device)


def _last_queries(index: Any, queries: int) -> int:
    """Returns how many of a mask's queries are taken by an index such as `[:, :, -3:, :]`, and 0 for any other."""
    if not isinstance(index, tuple) or len(index) not in (3, 4) or not all(isinstance(x, slice) for x in index):
        return 0
    rows, others = index[2], (*index[:2], *index[3:])
    takes_all_else = all(x.start is None and x.stop is None and x.step is None for x in others)
    if not takes_all_else or not isinstance(rows.start, int) or rows.stop is not None or rows.step is not None:
        return 0
    return min(-rows.start, queries) if rows.start < 0 else max(queries - rows.start, 0)


def _with_elements(x: Any) -> Any:
    """Returns an argument with plain tensors in place of lazy masks."""
    if type(x) in (list, tuple):
        return type(x)([_with_elements(each) for each in x])
    if not isinstance(x, LazyMask):
        return x
    if x.elements is None and x.whole is not None:
        x.elements = _with_elements(x.whole)[:, :, -x.shape[2] :]
    elif x.elements is None:
        x.elements = dense(x.described, x.shape, x.device)
        if x.shape[2] > 1 and not torch.compiler.is_compiling():
            message = "the model reads its attention mask, so that is built in full, which is slower"
            warnings.warn(message, PerformanceWarning, stacklevel=1)
    return x.elements


def lazy_mask(layout: Layout, shape: tuple[int, ...], device: Any, whole: LazyMask | None = None) -> Any:
    """Returns the mask of this shape that a layout stands for."""
    blank = torch.empty_strided(shape, (0, 0, 0, 0), dtype=torch.bool, device=device)
    if type(blank) is not torch.Tensor:  # torch.export's fake tensors can have no other class
        return dense(layout, shape, device)
    mask = blank.as_subclass(LazyMask)
    mask.described, mask.blank, mask.elements, mask.whole = layout, blank, None, whole
    return mask


def unwrapped(mask: Any, query: Any, key: Any) -> Any:
    """Returns a lazy mask's layout, if that holds for these tensors; or else a plain tensor. Other masks stay."""
    if not isinstance(mask, LazyMask):
        return mask
    fits = mask.shape == (query.shape[0], 1, query.shape[2], key.shape[2]) and key.shape[0] == query.shape[0]
    return mask.described if fits and not mask.has_elements() else _with_elements(mask)


def compact_masks(masking: Any) -> Callable[..., Any]:
    """Returns a function that makes the masks of `masking.sdpa_mask`, but lazily wherever their rule is known."""

    def compact_mask(*arguments: Any, **keywords: Any) -> Any:
        layout = None if arguments else _layout_for(masking, keywords)  # transformers itself gives only keywords
        if layout is None:
            return masking.sdpa_mask(*arguments, **keywords)
        if _may_be_left_out(layout, keywords):
            return None
        shape = keywords["batch_size"], 1, keywords["q_length"], keywords["kv_length"]
        return lazy_mask(layout, shape, keywords.get("device", "cpu"))

    return compact_mask


def _layout_for(masking: Any, keywords: dict[str, Any]) -> Layout | None:
    """Returns the layout of the mask that transformers asks for with these keywords, if it has one."""
    rule = rule_of(masking, keywords.get("mask_function", masking.causal_mask_function))
    if rule is None or keywords.get("use_vmap"):  # which says that the model has added parts of its own
        return None
    sizes = keywords["batch_size"], keywords["q_length"], keywords["kv_length"]
    padding = keywords.get("attention_mask")
    if 0 in sizes or (padding is not None and (padding.ndim != 2 or padding.shape[0] != sizes[0])):
        return None
    extent = Extent(*sizes, keywords.get("q_offset", 0), keywords.get("kv_offset", 0))
    return layout_of(rule, extent, padding, keywords.get("device", "cpu"), _packing.ends_of(rule.sequences))


def _may_be_left_out(layout: Layout, keywords: dict[str, Any]) -> bool:
    """Whether the layers do the same with no mask, and transformers allows that."""
    if not layout.hides_only_later_keys():
        return False
    if not layout.causal:
        return bool(keywords.get("allow_is_bidirectional_skip", False))
    queries, keys = keywords["q_length"], keywords["kv_length"]
    return bool(keywords.get("allow_is_causal_skip", True) and (queries == 1 or queries == keys))
