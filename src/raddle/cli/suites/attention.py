"""The suites of attention as servers and real models call it, and that beside FlashAttention-4."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from raddle import ops
from raddle.cli import bench
from raddle.cli.bench import Call, Case, Peer
from raddle.cli.suites.cold import Cold, cold_case
from raddle.ir.types import cdiv


class Heads(NamedTuple):
    """How many there are of each kind, and their size."""

    of_queries: int
    of_keys: int
    dim: int


class Shape(NamedTuple):
    """A batch of sequences that are all alike."""

    batch: int
    queries: int
    keys: int
    heads: Heads = Heads(32, 8, 128)

    def __str__(self) -> str:
        of_queries, of_keys, dim = self.heads
        return f"{self.batch} x {self.queries} on {self.keys} keys, {of_queries}/{of_keys} heads of {dim}"

    def inputs(self) -> list[Any]:
        """Returns q, k and v."""
        of_queries, of_keys, dim = self.heads
        q = bench.normal(self.batch, self.queries, of_queries, dim)
        return [q, *(bench.normal(self.batch, self.keys, of_keys, dim) for _ in range(2))]


PAGE_SIZE = 64  # unless a case names another
PREFILL = Shape(1, 2048, 16384)
MIXED = [
    (Shape(63, 1, 4096), Shape(1, 2048, 4096)),
    (Shape(31, 1, 1024), Shape(1, 1, 65536)),
    (Shape(31, 1, 1024), Shape(1, 100, 65536)),
]
ROOMY, CAPACITY = Shape(8, 1, 1024), 131072  # a batch, and the keys for which its page table has room
SMALL_DECODES = [Shape(1, 1, 1024), Shape(4, 1, 8192, Heads(64, 4, 128))]
IMAGES = [
    Shape(128, 197, 197, Heads(12, 12, 64)),
    Shape(64, 257, 257, Heads(16, 16, 80)),
    Shape(32, 256, 256, Heads(16, 16, 72)),
]
FEW_QUERIES = Shape(2, 64, 16384, Heads(16, 16, 96))
LATENT = [Shape(132, 1, 4096, Heads(heads, 1, 576)) for heads in (128, 16)]
LATENT_VALUES = 512  # the first channels of each key, which are also its value
FLASH4_SHAPES = [(128, 1024), (128, 4096), (128, 16384), (64, 4096), (256, 4096)]  # head size, length

_SMALL_HEAD = 64

_FLASH4 = Peer("FlashAttention-4", "flash_attn.cute", "flash_attn_func")


def _sdpa(backend: Any, q: Any, k: Any, v: Any) -> Any:
    """Returns the attention of one of torch's backends, with no mask, on arrays that are laid out as the op's."""
    with sdpa_kernel(backend):
        by_head = [x.transpose(1, 2) for x in (q, k, v)]
        grouped = q.shape[2] != k.shape[2]
        return torch.nn.functional.scaled_dot_product_attention(*by_head, enable_gqa=grouped).transpose(1, 2)


_cudnn = functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION)
_flash = functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION)


class _Pages:
    """Shuffled pages for sequences with these numbers of keys. Their table has room for `capacity` each, at least."""

    def __init__(self, lengths: Sequence[int], size: int, device: Any, capacity: int = 0) -> None:
        counts = [cdiv(length, size) for length in lengths]
        self.size = size
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self._order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0), device="cpu").to(device)
        self.table = self.lengths.new_zeros(len(lengths), max(*counts, cdiv(capacity, size)))
        for row, numbers in zip(self.table, self._order.split(counts)):
            row[: len(numbers)] = numbers

    def holding(self, x: Any) -> Any:
        """Returns a cache with these keys or values, of [batch, keys, heads, dim]. They must fill whole pages."""
        return x.reshape(-1, self.size, *x.shape[2:])[self._order.argsort()]

    def attention(self, q: Any, causal: bool = False) -> Callable[[Any, Any], Any]:
        """Returns a function of the two caches."""
        return lambda k, v: ops.attention(q, k, v, causal, lengths=self.lengths, pages=self.table, check=False)


def _paged(
    inputs: list[Any], size: int, *, causal: bool = False, dtype: Any = torch.bfloat16, capacity: int = 0
) -> Cold:
    """Returns the op's call on these inputs, with the keys and values moved to pages of this size and type."""
    q, k, v = inputs
    batch, keys, _, _ = k.shape
    pages = _Pages([keys] * batch, size, k.device, capacity)
    return Cold(pages.attention(q, causal), pages.holding(k).to(dtype), pages.holding(v).to(dtype))


def prefill_cases() -> Iterator[Case]:
    """Yields new tokens on a paged cache. cuDNN has no mask for that in torch, so beside it there is none."""
    fp8 = torch.float8_e4m3fn
    q, k, v = inputs = [x.to(fp8).to(x.dtype) for x in PREFILL.inputs()]  # so that an fp8 cache holds the same
    unpaged = Cold(functools.partial(_cudnn, q), k, v)
    for size in 16, PAGE_SIZE:
        yield cold_case(f"{PREFILL}, pages of {size}", _paged(inputs, size), "cuDNN, unpaged", unpaged)
    narrow = _paged(inputs, PAGE_SIZE, dtype=fp8)
    yield cold_case(f"{PREFILL}, pages of {PAGE_SIZE}, fp8", narrow, "cuDNN, unpaged", unpaged)
    unpaged = Cold(functools.partial(ops.attention, q, causal=True), k, v)
    yield cold_case(f"{PREFILL}, causal, pages of 1", _paged(inputs, 1, causal=True), "Raddle, unpaged", unpaged)


def cache_cases() -> Iterator[Case]:
    """Yields uneven batches, and decoding steps that are too small to fill the GPU."""
    for first, second in MIXED:
        yield _mixed_case(first, second)
    q, k, v = inputs = ROOMY.inputs()
    ours, theirs = _paged(inputs, PAGE_SIZE, capacity=CAPACITY), Cold(functools.partial(_cudnn, q), k, v)
    yield cold_case(f"{ROOMY}, a page table for {CAPACITY}", ours, "cuDNN, unpaged", theirs)
    for shape in SMALL_DECODES:
        yield _dense_case(shape, "cuDNN", _cudnn)


def _mixed_case(first: Shape, second: Shape) -> Case:
    """Returns one packed call for two kinds of sequence, beside a call for each kind on the same cache."""
    of_queries, of_keys, dim = first.heads
    sequences = [first] * first.batch + [second] * second.batch
    ends = [0, *itertools.accumulate(each.queries for each in sequences)]
    q = bench.normal(ends[-1], of_queries, dim)
    offsets = torch.tensor(ends, dtype=torch.int32, device=q.device)
    pages = _Pages([each.keys for each in sequences], PAGE_SIZE, q.device)
    page_count = sum(cdiv(each.keys, PAGE_SIZE) for each in sequences)
    caches = [bench.normal(page_count, PAGE_SIZE, of_keys, dim) for _ in range(2)]
    tokens, batches = [first.batch * first.queries, second.batch * second.queries], [first.batch, second.batch]
    kinds = [*zip((first, second), q.split(tokens), pages.lengths.split(batches), pages.table.split(batches))]

    def together(k: Any, v: Any) -> Any:
        out: Any = ops.attention(q, k, v, True, offsets=offsets, lengths=pages.lengths, pages=pages.table, check=False)
        return out.split(tokens)

    def apart(k: Any, v: Any) -> Any:
        outputs = []
        for shape, rows, lengths, table in kinds:
            queries, used = rows.unflatten(0, (shape.batch, shape.queries)), table[:, : cdiv(shape.keys, PAGE_SIZE)]
            outputs.append(ops.attention(queries, k, v, True, lengths=lengths, pages=used, check=False))
        return tuple(outputs)

    name = " and ".join(f"{each.batch} x {each.queries} on {each.keys} keys" for each in (first, second))
    return cold_case(name, Cold(together, *caches), "Raddle, as two calls", Cold(apart, *caches))


def _dense_case(shape: Shape, peer: str, attend: Callable[..., Any]) -> Case:
    """Returns attention with no mask and no pages."""
    inputs = shape.inputs()
    return cold_case(str(shape), Cold(ops.attention, *inputs), peer, Cold(attend, *inputs))


def encoder_cases() -> Iterator[Case]:
    """Yields the short sequences and odd head sizes of image models, and a few queries on many keys."""
    for shape in IMAGES:
        yield _dense_case(shape, "cuDNN", _cudnn)
    yield _dense_case(FEW_QUERIES, "SDPA (flash)", _flash)


def latent_cases() -> Iterator[Case]:
    """Yields latent decoding on a paged cache. Products limit many heads, and the memory's bandwidth few."""
    for shape in LATENT:
        yield from _latent_cases(shape)


def _latent_cases(shape: Shape) -> Iterator[Case]:
    """Yields one shape of that beside SDPA, and beside a copy of as many bytes as its cache has."""
    heads, _, dim = shape.heads
    q, k = bench.normal(shape.batch, 1, heads, dim), bench.normal(shape.batch, shape.keys, 1, dim)
    pages = _Pages([shape.keys] * shape.batch, PAGE_SIZE, q.device)
    attend = pages.attention(q)
    as_queries = q.transpose(1, 2)  # to the peer, the heads are so many queries of one head

    ours = Cold(lambda cache: attend(cache, cache[..., :LATENT_VALUES]), pages.holding(k))
    theirs = Cold(lambda keys: _sdpa(SDPBackend.EFFICIENT_ATTENTION, as_queries, keys, keys[..., :LATENT_VALUES]), k)
    flops = 2 * shape.batch * heads * shape.keys * (dim + LATENT_VALUES)
    case = cold_case(str(shape), ours, "SDPA, unpaged", theirs, flops)
    yield case
    yield replace(case, name=f"{shape}, bandwidth", peer="copy", theirs=bench.copying(k), flops=0, compare=False)


def flash4_cases() -> Iterator[Case]:
    """Yields plain attention, full and causal, beside FlashAttention-4."""
    for dim, length in FLASH4_SHAPES:
        inputs = bench.attention_inputs(dim, length)
        for causal in False, True:
            yield _flash4_case(inputs, causal)


def flash4_backward_cases() -> Iterator[Case]:
    """Yields the backward passes of the same. Small heads come twice, since they are faster in `any_order`."""
    for dim, length in FLASH4_SHAPES:
        inputs = [x.requires_grad_() for x in bench.attention_inputs(dim, length)]
        for causal in False, True:
            cases = [case := _flash4_case(inputs, causal)]
            if dim <= _SMALL_HEAD:
                ours = functools.partial(ops.attention, *inputs, causal, any_order=True)
                cases.append(replace(case, name=f"{case.name}, in any order", ours=ours))
            yield from (bench.differentiated(each, inputs, bench.BACKWARD_WORK) for each in cases)


def _flash4_case(inputs: list[Any], causal: bool) -> Case:
    """Returns attention beside FlashAttention-4's, if that is installed."""
    alone = replace(bench.attention_case(inputs, causal), peer=_FLASH4.name, theirs=None)
    return alone.with_peer(functools.partial(_flash4, inputs, causal)) if _FLASH4.is_installed() else alone


def _flash4(inputs: list[Any], causal: bool) -> Call:
    """Returns FlashAttention-4's call."""
    return functools.partial(bench.output, functools.partial(_FLASH4.load(), *inputs, causal=causal))
