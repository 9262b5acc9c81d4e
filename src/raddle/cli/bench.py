"""The cases of `raddle bench`: each is a call of an op, and a call of a peer that does the same work.

A suite yields its cases one by one, so that it need not hold the arrays of all at once. `measuring` times them.
The package `suites` has more, with the shapes that servers bring.
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from raddle import ops

# Products.
MATMUL_SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 8192, 1024), (8192, 14336, 4096)]  # M, N, K
THIN_ROWS = (1, 16, 64, 128)  # M
THIN_SIZE = 8192  # N and K
PRODUCT_SIZE = 4096  # M, N and K, for the other types of operand
BLOCK_SCALED_SHAPE = (4096, 7168, 7168)  # M, N, K
_BLOCK = 128  # elements along K, and columns of b, that share a scale

# Attention. A shape is a head size and a length; and for the backward pass, the query heads for each key head.
ATTENTION_SHAPES = [(128, 1024), (128, 4096), (128, 16384), (64, 4096), (64, 16384), (256, 4096), (256, 16384)]
BACKWARD_SHAPES = [
    *((128, length, 1) for length in (1024, 2048, 4096, 16384)),
    *((128, length, 4) for length in (4096, 16384)),
    *((dim, 4096, 1) for dim in (96, 64)),
]
FEW_KEY_HEADS_SHAPES = [(1, 5000), (3, 5000), (1, 16384)]  # batch and length, for more causal backward passes
FEW_KEY_HEADS = 32, 4  # their query and key heads
DROPOUT_SHAPES = [(128, 4096), (64, 4096)]
DROPOUT = 0.1
TOKENS = 16384  # over the whole batch
CHANNELS = 2048  # over all the heads
_USUAL_DIM = 128  # the head size of the variants, and of packed and fp8 attention
BACKWARD_WORK = 2.5  # the backward pass's operations over the forward's: five products against two

# Its variants, and decoding from a cache.
VARIANT_LENGTH = 8192
WINDOW = 1024  # keys
DOCUMENT = 1024  # tokens, on average
CAP = 30.0
CACHE_SHAPE = (32, 8192, 8, 128)  # batch, length, key heads, dim
QUERY_HEADS = 32
PAGE_SIZES = (16, 256)

# The delta rule.
DELTA_SHAPES = [(4, 4096), (1, 8192), (1, 32768)]  # batch, length
DELTA_BACKWARD_SHAPES = [(4, 4096), (1, 32768)]
KEY_HEADS, VALUE_HEADS, HEAD_SIZE = 16, 32, 128
_DECODING_BATCHES = (64, 1)
_GATE_BIAS = 3  # before the sigmoid, so that a token keeps about 95% of the state
_WEAK_FADE = 1e-3

_GRAPH_CALLS = 50  # a graph of one short call would time the graph's launch

Call = Callable[[], Any]
Timer = Callable[[Mapping[str, Call]], dict[str, float]]  # gives the milliseconds of each call


@dataclass
class Case:
    """One row of a table."""

    name: str
    ours: Call
    peer: str  # its name
    theirs: Call | None  # None if the peer is not installed, or fails
    flops: float = 0  # of one call, or 0 if only its time is shown
    graph: bool = False  # whether the calls are timed in a CUDA graph, without the host's time
    compare: bool = True  # whether the two must give the same results
    failure: str | None = None  # what the peer said, if it cannot run here
    graph_calls: int = _GRAPH_CALLS  # in such a graph
    timer: Timer | None = None  # in place of bursts on the GPU's clock
    tokens: int = 0  # that one call generates

    def with_peer(self, prepare: Callable[[], Call]) -> "Case":
        """The same case beside the call that `prepare` returns. If that fails, it has no peer, and says why.

        Peers need some GPUs, as torch's products of 8-bit floats do, and each refuses the others in its own way.
        """
        try:
            theirs = prepare()
            theirs()
        except Exception as error:
            return replace(self, theirs=None, failure=first_line(error))
        return replace(self, theirs=theirs)


def first_line(error: Exception) -> str:
    """Returns what a row says of an error."""
    line, _, _ = str(error).strip().partition("\n")
    return line or type(error).__name__


class Peer(NamedTuple):
    """A function in a package that does not come with torch."""

    name: str
    module: str
    function: str

    def is_installed(self) -> bool:
        """Whether its package is there."""
        package, _, _ = self.module.partition(".")
        return importlib.util.find_spec(package) is not None

    def load(self) -> Any:
        """Imports the function."""
        return getattr(importlib.import_module(self.module), self.function)


_CHUNKED_DELTA = Peer("FlashQLA", "flash_qla", "chunk_gated_delta_rule")
_CHUNKED_KDA = Peer("FLA", "fla.ops.kda", "chunk_kda")
_RECURRENT_DELTA = Peer("FLA", "fla.ops.gated_delta_rule", "fused_recurrent_gated_delta_rule")


def normal(*shape: int) -> Any:
    """Returns a tensor of random bfloat16 on the GPU."""
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def copying(*arrays: Any) -> Call:
    """Returns a plain copy that moves as many bytes as these arrays have: half are read, and half written."""
    half = sum(x.nbytes for x in arrays) // 2
    source = normal(half // torch.bfloat16.itemsize)
    return functools.partial(torch.empty_like(source).copy_, source)


def _matmul_case(name: str, a: Any, b: Any, flops: float = 0) -> Case:
    """Returns a product beside cuBLAS's."""
    return Case(name, functools.partial(ops.matmul, a, b), "cuBLAS", functools.partial(torch.matmul, a, b), flops)


def _matmul_cases() -> Iterator[Case]:
    """Yields large products."""
    for m, n, k in MATMUL_SHAPES:
        yield _matmul_case(f"{m} x {n} x {k}", normal(m, k), normal(k, n), flops=2 * m * n * k)


def _thin_cases() -> Iterator[Case]:
    """Yields products of a few rows with a large matrix, which is stored either way."""
    weights = normal(THIN_SIZE, THIN_SIZE)
    for layout, b in ("[K, N]", weights), ("[N, K]", weights.T):
        for m in THIN_ROWS:
            yield _matmul_case(f"M = {m}, b stored as {layout}", normal(m, THIN_SIZE), b)


def _product_cases() -> Iterator[Case]:
    """Yields products of other types than bfloat16."""
    yield from _float32_cases()
    yield from _int8_cases()
    yield _mixed_fp8_case()
    yield _block_scaled_case()


def both_layouts(b: Any) -> list[tuple[str, Any]]:
    """Returns a right operand with contiguous rows, and then with contiguous columns, each with the words for that."""
    return [("b stored as [K, N]", b), ("b stored as [N, K]", b.T.contiguous().T)]


def _cublas_float32(a: Any, b: Any, tf32: bool) -> Any:
    """Returns cuBLAS's product, with or without tf32, and leaves torch's setting as it was."""
    settings = torch.backends.cuda.matmul
    before = settings.allow_tf32
    settings.allow_tf32 = tf32
    try:
        return torch.matmul(a, b)
    finally:
        settings.allow_tf32 = before


def _float32_cases() -> Iterator[Case]:
    """Yields products of float32, with all their bits and as tf32."""
    size = PRODUCT_SIZE
    a, b = (normal(size, size).float().normal_() for _ in range(2))  # drawn again, so that every bit is random

    def case(name: str, right: Any, tf32: bool) -> Case:
        ours = functools.partial(ops.matmul, a, right, tf32=tf32)
        return Case(name, ours, "cuBLAS", functools.partial(_cublas_float32, a, right, tf32), flops=2 * size**3)

    yield case(f"fp32, {size}^3", b, tf32=False)
    for layout, right in both_layouts(b):
        yield case(f"tf32, {size}^3, {layout}", right, tf32=True)


def _int8_cases() -> Iterator[Case]:
    """Yields products of int8. Where K is not contiguous in b, our time includes a copy."""
    size = PRODUCT_SIZE
    a, b = (torch.randint_like(normal(size, size), -128, 128, dtype=torch.int8) for _ in range(2))
    for layout, right in both_layouts(b):
        ours, theirs = functools.partial(ops.matmul, a, right), functools.partial(torch._int_mm, a, right)
        yield Case(f"int8, {size}^3, {layout}", ours, "torch._int_mm", theirs, flops=2 * size**3)


def _scaled_case(name: str, a: Any, b: Any, a_scale: Any, b_scale: Any) -> Case:
    """Returns a product of 8-bit floats beside torch's. The columns of b must be contiguous."""
    ours = functools.partial(ops.matmul, a, b, a_scale=a_scale, b_scale=b_scale)
    theirs = functools.partial(torch._scaled_mm, a, b, a_scale, b_scale, out_dtype=torch.bfloat16)
    return Case(name, ours, "torch._scaled_mm", theirs, flops=2 * a.numel() * b.shape[1])


def _scales(*shape: int) -> Any:
    """Returns random float32 near 1."""
    return normal(*shape).float().sigmoid() + 0.5


def _mixed_fp8_case() -> Case:
    """Returns a product of the two kinds of 8-bit float, with one scale for each operand."""
    size = PRODUCT_SIZE
    a, b = normal(size, size).to(torch.float8_e4m3fn), normal(size, size).to(torch.float8_e5m2)
    return _scaled_case(f"e4m3 by e5m2, {size}^3", a, b.T, _scales(), _scales())


def _block_scaled_case() -> Case:
    """Returns a product of 8-bit floats with a scale for each block. torch wants the scales' columns contiguous."""
    m, n, k = BLOCK_SCALED_SHAPE
    a, b = normal(m, k).to(torch.float8_e4m3fn), normal(n, k).to(torch.float8_e4m3fn)
    a_scale, b_scale = _scales(k // _BLOCK, m), _scales(n // _BLOCK, k // _BLOCK)
    return _scaled_case(f"fp8 with block scales, {m} x {n} x {k}", a, b.T, a_scale.T, b_scale.T)


def cudnn_attention(q: Any, k: Any, v: Any, causal: bool, dropout: float = 0.0) -> Any:
    """Returns cuDNN's attention. Its arrays are [batch, heads, length, dim]."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        grouped = q.shape[1] != k.shape[1]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, None, dropout, causal, enable_gqa=grouped)


def attention_inputs(dim: int, length: int, group: int = 1) -> list[Any]:
    """Returns q, k and v, with `group` query heads for each key head."""
    batch, heads = TOKENS // length, CHANNELS // dim
    return [normal(batch, length, count, dim) for count in (heads, heads // group, heads // group)]


def _masking(causal: bool) -> str:
    """Returns the word for it in a case's name."""
    return "causal" if causal else "full"


def attention_case(inputs: list[Any], causal: bool) -> Case:
    """Returns attention beside cuDNN's."""
    q, k, v = (x.transpose(1, 2) for x in inputs)
    _, heads, length, dim = q.shape
    groups = f"groups of {heads // k.shape[1]}, " if q.shape != k.shape else ""
    all_flops = 4.0 * q.numel() * length  # two products, each with a multiplication and an addition
    return Case(
        f"dim {dim}, length {length}, {groups}{_masking(causal)}",
        functools.partial(ops.attention, *inputs, causal),
        "cuDNN",
        lambda: cudnn_attention(q, k, v, causal).transpose(1, 2),
        flops=all_flops / 2 if causal else all_flops,
    )


def _attention_cases() -> Iterator[Case]:
    """Yields plain attention, full and causal."""
    for dim, length in ATTENTION_SHAPES:
        inputs = attention_inputs(dim, length)
        for causal in False, True:
            yield attention_case(inputs, causal)


def _same_document(b: Any, h: Any, i: Any, j: Any, documents: Any) -> Any:
    """Whether a query and a key are in one document. It is both tile code and code for flex_attention."""
    return documents[b, i] == documents[b, j]


def _variant_cases() -> Iterator[Case]:
    """Yields variants of causal attention. The peer's block mask is made beforehand, and ours within each call."""
    inputs = attention_inputs(_USUAL_DIM, VARIANT_LENGTH)
    compiled = torch.compile(flex_attention, dynamic=False)
    batch, length, heads, _ = inputs[0].shape
    device = inputs[0].device
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=device) / heads)  # ALiBi's usual ones
    starts_document = torch.rand(batch, length, generator=torch.Generator().manual_seed(0)) < 1 / DOCUMENT
    documents = starts_document.cumsum(1).to(device, torch.int32)

    def case(name: str, mask: Any = lambda b, h, i, j: True, score: Any = None, **options: Any) -> Case:
        """The peer takes the functions `mask` and `score`, and the op takes the options."""
        blocks = create_block_mask(lambda b, h, i, j: (i >= j) & mask(b, h, i, j), batch, None, length, length, device)
        q, k, v = (x.transpose(1, 2) for x in inputs)
        ours = functools.partial(ops.attention, *inputs, True, **options)
        return Case(name, ours, "flex_attention", lambda: compiled(q, k, v, score, blocks).transpose(1, 2))

    yield case(f"window of {WINDOW}", mask=lambda b, h, i, j: i - j < WINDOW, window=(WINDOW - 1, None))
    yield case("soft-cap", score=lambda s, b, h, i, j: CAP * torch.tanh(s / CAP), softcap=CAP)
    yield case("ALiBi", score=lambda s, b, h, i, j: s + slopes[h] * (j - i), alibi=slopes)
    yield case(
        "documents",
        mask=lambda b, h, i, j: _same_document(b, h, i, j, documents),
        mask_mod=_same_document,
        tables=(documents,),
    )


def _serving_cases() -> Iterator[Case]:
    """Yields the forms of attention that a server uses."""
    yield from _packed_cases()
    yield from _paged_cases()
    yield from _fp8_cases()


def _packed_cases() -> Iterator[Case]:
    """Yields several sequences of one length, packed, beside the same as a batch."""
    for length in sorted({length for _, length in ATTENTION_SHAPES} - {TOKENS}):
        inputs = attention_inputs(_USUAL_DIM, length)
        ends = torch.arange(0, TOKENS + 1, length, dtype=torch.int32, device=inputs[0].device)
        packed = [x.flatten(0, 1) for x in inputs]
        ours = functools.partial(ops.attention, *packed, True, offsets=ends, key_offsets=ends, check=False)
        yield Case(f"packed, length {length}", ours, "dense", functools.partial(ops.attention, *inputs, True))


def _paged_cases() -> Iterator[Case]:
    """Yields a step of decoding from full caches with shuffled pages, beside a copy of as many bytes."""
    batch, length, key_heads, dim = CACHE_SHAPE
    q, caches = normal(batch, 1, QUERY_HEADS, dim), normal(2, *CACHE_SHAPE)
    lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    copy = copying(caches)
    for size in PAGE_SIZES:
        pages = torch.randperm(batch * length // size, dtype=torch.int32, device=q.device).view(batch, -1)
        k, v = caches.view(2, -1, size, key_heads, dim)
        ours = functools.partial(ops.attention, q, k, v, lengths=lengths, pages=pages, check=False)
        yield Case(f"decoding, pages of {size}", ours, "copy", copy, compare=False)


def _fp8_cases() -> Iterator[Case]:
    """Yields attention in fp8, beside the same in bfloat16."""
    wide = attention_inputs(_USUAL_DIM, TOKENS)
    narrow = [x.to(torch.float8_e4m3fn) for x in wide]
    for causal in False, True:
        ours = functools.partial(ops.attention, *narrow, causal)
        theirs = functools.partial(ops.attention, *wide, causal)
        yield Case(f"fp8, length {TOKENS}, {_masking(causal)}", ours, "bf16", theirs, compare=False)


def delta_inputs(batch: int, length: int, *, kda: bool = False, fade: float = 1, unit: bool = True) -> list[Any]:
    """Returns q, k, v, g and beta. `fade` scales the log gates, and `unit` gives q and k a length of 1."""
    q, k = (normal(batch, length, VALUE_HEADS if kda else KEY_HEADS, HEAD_SIZE) for _ in range(2))
    if unit:
        q, k = (torch.nn.functional.normalize(x.float(), dim=-1).bfloat16() for x in (q, k))
    by_head = batch, length, VALUE_HEADS
    v = normal(*by_head, HEAD_SIZE)
    gate_shape = v.shape if kda else by_head
    g = fade * torch.nn.functional.logsigmoid(normal(*gate_shape).float() + _GATE_BIAS)
    beta = normal(*by_head).float().sigmoid()
    return [q, k, v, g, beta]


def _delta_case(name: str, peer: Peer, inputs: list[Any], normalize: bool = False) -> Case:
    """Returns the delta rule beside a peer's. The inputs may end with a state."""
    options: dict[str, Any] = {"normalize_qk": True} if normalize else {}
    ours = functools.partial(ops.gated_delta_rule, *inputs, **options)

    def imported() -> Call:
        return functools.partial(
            peer.load(),
            **dict(zip(["q", "k", "v", "g", "beta", "initial_state"], inputs)),
            output_final_state=True,
            use_qk_l2norm_in_kernel=normalize,
        )

    alone = Case(name, ours, peer.name, None)
    return alone.with_peer(imported) if peer.is_installed() else alone


def _delta_cases() -> Iterator[Case]:
    """Yields Gated DeltaNet on long sequences."""
    for batch, length in DELTA_SHAPES:
        yield _delta_case(f"{batch} x {length}", _CHUNKED_DELTA, delta_inputs(batch, length))
    batch, length = DELTA_SHAPES[-1]
    yield _delta_case(f"{batch} x {length}, weak gates", _CHUNKED_DELTA, delta_inputs(batch, length, fade=_WEAK_FADE))
    batch, length = DELTA_SHAPES[0]
    unnormalised = delta_inputs(batch, length, unit=False)
    yield _delta_case(f"{batch} x {length}, normalising", _CHUNKED_DELTA, unnormalised, normalize=True)


def _kda_cases() -> Iterator[Case]:
    """Yields KDA on long sequences."""
    for batch, length in DELTA_SHAPES:
        yield _delta_case(f"{batch} x {length}", _CHUNKED_KDA, delta_inputs(batch, length, kda=True))


def _decode_cases() -> Iterator[Case]:
    """Yields one token of the delta rule. The host limits a batch of 1, and the memory's bandwidth a large one."""
    for batch in _DECODING_BATCHES:
        q, k, v, g, beta = delta_inputs(batch, 1)
        state = normal(batch, VALUE_HEADS, HEAD_SIZE, HEAD_SIZE).float()
        inputs = [q, k, v, g, beta, state]
        step = _delta_case(f"batch {batch}", _RECURRENT_DELTA, inputs)
        yield replace(step, name=f"{step.name}, in a graph", graph=True)
        if batch == 1:
            yield replace(step, name=f"{step.name}, host time")
        else:
            copy = copying(*inputs, v, state)  # the results are as large as v and the state
            yield Case(f"{step.name}, bandwidth", step.ours, "copy", copy, compare=False)


def output(call: Call) -> Any:
    """Makes a call, and returns its first result."""
    results = call()
    return results[0] if isinstance(results, tuple) else results


def differentiated(case: Case, inputs: list[Any], work: float = 0) -> Case:
    """Returns the backward passes of a case whose inputs require gradients.

    `work` is their operations over those of the forward pass.
    """
    d_out = normal(*output(case.ours).shape)

    def backward(call: Call) -> Call:
        return functools.partial(torch.autograd.grad, output(call), inputs, d_out, retain_graph=True)

    alone = replace(case, ours=backward(case.ours), theirs=None, flops=case.flops * work)
    return alone.with_peer(functools.partial(backward, case.theirs)) if case.theirs else alone


def _backward_cases() -> Iterator[Case]:
    """Yields attention's backward pass, full and causal."""
    for (dim, length, group), causal in itertools.product(BACKWARD_SHAPES, (False, True)):
        inputs = [x.requires_grad_() for x in attention_inputs(dim, length, group)]
        yield differentiated(attention_case(inputs, causal), inputs, BACKWARD_WORK)
    of_queries, of_keys = FEW_KEY_HEADS
    for batch, length in FEW_KEY_HEADS_SHAPES:
        inputs = [normal(batch, length, heads, _USUAL_DIM).requires_grad_() for heads in (of_queries, of_keys, of_keys)]
        case = differentiated(attention_case(inputs, causal=True), inputs, BACKWARD_WORK)
        yield replace(case, name=f"{case.name}, batch {batch}")


def _dropout_cases() -> Iterator[Case]:
    """Yields attention's forward and backward passes together, with dropout. The two sides drop other weights."""
    for (dim, length), causal in itertools.product(DROPOUT_SHAPES, (False, True)):
        inputs = [x.requires_grad_() for x in attention_inputs(dim, length)]
        case, d_out = attention_case(inputs, causal), normal(*inputs[0].shape)
        q, k, v = (x.transpose(1, 2) for x in inputs)
        ours = functools.partial(ops.attention, *inputs, causal, dropout=DROPOUT)
        theirs = functools.partial(cudnn_attention, q, k, v, causal, DROPOUT)
        yield replace(
            case,
            ours=functools.partial(_both_passes, ours, inputs, d_out),
            theirs=functools.partial(_both_passes, theirs, inputs, d_out.transpose(1, 2)),
            flops=case.flops * (1 + BACKWARD_WORK),
            compare=False,
        )


def _both_passes(forward: Call, inputs: list[Any], d_out: Any) -> Any:
    """Makes a call, and returns the gradients of its inputs."""
    return torch.autograd.grad(forward(), inputs, d_out, retain_graph=True)


def _delta_backward_cases() -> Iterator[Case]:
    """Yields the backward passes of Gated DeltaNet and of KDA."""
    kinds = ("Gated DeltaNet", _CHUNKED_DELTA), ("KDA", _CHUNKED_KDA)
    for (name, peer), (batch, length) in itertools.product(kinds, DELTA_BACKWARD_SHAPES):
        inputs = [x.requires_grad_() for x in delta_inputs(batch, length, kda=name == "KDA")]
        yield differentiated(_delta_case(f"{name}, {batch} x {length}", peer, inputs), inputs)


SUITES = {
    "matmul": _matmul_cases,
    "products": _product_cases,
    "attention": _attention_cases,
    "thin": _thin_cases,
    "variants": _variant_cases,
    "serving": _serving_cases,
    "delta": _delta_cases,
    "kda": _kda_cases,
    "decode": _decode_cases,
    "backward": _backward_cases,
    "dropout": _dropout_cases,
    "delta_backward": _delta_backward_cases,
}
