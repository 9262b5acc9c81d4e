"""Times the ops beside their peers. It needs a Hopper GPU and a CUDA build of torch."""

import functools
import importlib.util
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.table import Table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from raddle import ops
from raddle.targets.nvidia.runtime.timer import race
from raddle.view.tables import speed_table, table

MATMUL_SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 8192, 1024), (8192, 14336, 4096)]  # M, N, K
ATTENTION_SHAPES = [(128, 1024), (128, 4096), (128, 16384), (64, 4096), (64, 16384), (256, 4096), (256, 16384)]
# Head size, length, and query heads for each key head.
BACKWARD_SHAPES = [
    *((128, length, 1) for length in (1024, 2048, 4096, 16384)),
    *((128, length, 4) for length in (4096, 16384)),
    *((dim, 4096, 1) for dim in (96, 64)),
]
TOKENS, CHANNELS = 16384, 2048  # of attention, over the whole batch and all heads
THIN_ROWS, THIN_SIZE = (1, 16, 64, 128), 8192  # M; and N and K
VARIANT_LENGTH, WINDOW, DOCUMENT, CAP = 8192, 1024, 1024, 30.0  # a document has that many tokens on average
CACHE_SHAPE, QUERY_HEADS, PAGE_SIZES = (32, 8192, 8, 128), 32, (16, 256)
DELTA_SHAPES = [(4, 4096), (1, 8192), (1, 32768)]  # batch, length
KEY_HEADS, VALUE_HEADS, HEAD_SIZE = 16, 32, 128  # of the delta rule
PACKAGES = {"FlashQLA": "flash_qla", "FLA": "fla"}  # the peers that do not come with torch
TOLERANCE = 2e-2  # of the relative RMS difference from a peer
_GRAPH_CALLS = 50  # a graph of one short call would time the graph's launch

Call = Callable[[], Any]


@dataclass
class Case:
    name: str
    ours: Call
    peer: str
    theirs: Call | None  # None if the peer is not installed
    flops: float = 0
    graph: bool = False
    compare: bool = True


def normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cudnn_attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    """Takes and returns [batch, heads, length, dim]."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        grouped = q.shape[1] != k.shape[1]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def _matmul_cases() -> Iterator[Case]:
    for m, n, k in MATMUL_SHAPES:
        a, b = normal(m, k), normal(k, n)
        ours, theirs = (functools.partial(function, a, b) for function in (ops.matmul, torch.matmul))
        yield Case(f"{m} x {n} x {k}", ours, "cuBLAS", theirs, 2 * m * n * k)


def _attention_case(inputs: list[Any], causal: bool) -> Case:
    (_, length, _, dim), (q, k, v) = inputs[0].shape, (x.transpose(1, 2) for x in inputs)
    groups = f"groups of {q.shape[1] // k.shape[1]}, " * (q.shape != k.shape)
    return Case(
        f"dim {dim}, length {length}, {groups}{'causal' if causal else 'full'}",
        functools.partial(ops.attention, *inputs, causal),
        "cuDNN",
        lambda: cudnn_attention(q, k, v, causal).transpose(1, 2),
        4 * q.numel() * length / (1 + causal),
    )


def _attention_cases() -> Iterator[Case]:
    for dim, length in ATTENTION_SHAPES:
        inputs = [normal(TOKENS // length, length, CHANNELS // dim, dim) for _ in range(3)]
        yield from (_attention_case(inputs, causal) for causal in (False, True))


def _thin_cases() -> Iterator[Case]:
    weights = normal(THIN_SIZE, THIN_SIZE)
    for (layout, b), m in itertools.product([("[K, N]", weights), ("[N, K]", weights.T)], THIN_ROWS):
        a = normal(m, THIN_SIZE)
        ours, theirs = (functools.partial(function, a, b) for function in (ops.matmul, torch.matmul))
        yield Case(f"M = {m}, b stored as {layout}", ours, "cuBLAS", theirs)


def _heads_of_128(length: int) -> list[Any]:
    return [normal(TOKENS // length, length, CHANNELS // 128, 128) for _ in range(3)]


def _same_document(b: Any, h: Any, i: Any, j: Any, documents: Any) -> Any:
    return documents[b, i] == documents[b, j]


def _variant_cases() -> Iterator[Case]:
    """All are causal. The peer's block mask is made beforehand, and ours within each call."""
    inputs, compiled = _heads_of_128(VARIANT_LENGTH), torch.compile(flex_attention, dynamic=False)
    (batch, length, heads, _), where = inputs[0].shape, inputs[0].device
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=where) / heads)
    starts = torch.rand(batch, length, generator=torch.Generator().manual_seed(0)) < 1 / DOCUMENT
    documents = starts.cumsum(1).to(where, torch.int32)

    def case(name: str, mask: Any = lambda b, h, i, j: True, score: Any = None, **options: Any) -> Case:
        blocks = create_block_mask(lambda b, h, i, j: (i >= j) & mask(b, h, i, j), batch, None, length, length, where)
        q, k, v = (x.transpose(1, 2) for x in inputs)
        ours = functools.partial(ops.attention, *inputs, True, **options)
        return Case(name, ours, "flex_attention", lambda: compiled(q, k, v, score, blocks).transpose(1, 2))

    yield case(f"window of {WINDOW}", lambda b, h, i, j: i - j < WINDOW, window=(WINDOW - 1, None))
    yield case("soft-cap", score=lambda s, b, h, i, j: CAP * torch.tanh(s / CAP), softcap=CAP)
    yield case("ALiBi", score=lambda s, b, h, i, j: s + slopes[h] * (j - i), alibi=slopes)
    same = {"mask_mod": _same_document, "tables": (documents,)}
    yield case("documents", lambda b, h, i, j: _same_document(b, h, i, j, documents), **same)


def _copying(*arrays: Any) -> Call:
    """Half as many bytes as these have are read, and half written."""
    source = normal(sum(x.nbytes for x in arrays) // 4)
    return functools.partial(torch.empty_like(source).copy_, source)


def _serving_cases() -> Iterator[Case]:
    for length in sorted({length for _, length in ATTENTION_SHAPES} - {TOKENS}):
        inputs = _heads_of_128(length)
        ends = torch.arange(0, TOKENS + 1, length, dtype=torch.int32, device=inputs[0].device)
        packed = [x.flatten(0, 1) for x in inputs]
        ours = functools.partial(ops.attention, *packed, True, offsets=ends, key_offsets=ends, check=False)
        yield Case(f"packed, length {length}", ours, "dense", functools.partial(ops.attention, *inputs, True))
    (batch, length, *head), inputs = CACHE_SHAPE, _heads_of_128(TOKENS)
    q, caches = normal(batch, 1, QUERY_HEADS, head[1]), normal(2, *CACHE_SHAPE)
    lengths, copy = torch.full((batch,), length, dtype=torch.int32, device=q.device), _copying(caches)
    for size in PAGE_SIZES:
        pages = torch.randperm(batch * length // size, dtype=torch.int32, device=q.device).view(batch, -1)
        paged = caches.view(2, -1, size, *head)
        ours = functools.partial(ops.attention, q, *paged, lengths=lengths, pages=pages, check=False)
        yield Case(f"decoding, pages of {size}", ours, "copy", copy, compare=False)
    narrow = [x.to(torch.float8_e4m3fn) for x in inputs]
    for causal in False, True:
        ours, wide = (functools.partial(ops.attention, *given, causal) for given in (narrow, inputs))
        yield Case(f"fp8, length {TOKENS}, {'causal' if causal else 'full'}", ours, "bf16", wide, compare=False)


def delta_inputs(batch: int, length: int, *, kda: bool = False, fade: float = 1, unit: bool = True) -> list[Any]:
    """q, k, v, g and beta. `fade` scales the log gates, and `unit` gives q and k a length of 1."""
    q, k = (normal(batch, length, VALUE_HEADS if kda else KEY_HEADS, HEAD_SIZE) for _ in range(2))
    if unit:
        q, k = (torch.nn.functional.normalize(x.float(), dim=-1).bfloat16() for x in (q, k))
    v = normal(batch, length, VALUE_HEADS, HEAD_SIZE)
    g = fade * torch.nn.functional.logsigmoid(normal(*v.shape[: 4 if kda else 3]).float() + 3)
    return [q, k, v, g, normal(*v.shape[:3]).float().sigmoid()]


def _delta_case(name: str, peer: str, function: str, inputs: list[Any], normalize: bool = False) -> Case:
    """`function` is a path in the peer's package. The inputs may end with a state."""
    options: dict[str, Any] = {"normalize_qk": True} if normalize else {}
    ours = functools.partial(ops.gated_delta_rule, *inputs, **options)
    if not importlib.util.find_spec(PACKAGES[peer]):
        return Case(name, ours, peer, None)
    module, _, function = f"{PACKAGES[peer]}.{function}".rpartition(".")
    theirs = functools.partial(
        getattr(importlib.import_module(module), function),
        **dict(zip(["q", "k", "v", "g", "beta", "initial_state"], inputs)),
        output_final_state=True,
        use_qk_l2norm_in_kernel=normalize,
    )
    return Case(name, ours, peer, theirs)


def _delta_cases() -> Iterator[Case]:
    def case(shape: tuple[int, int], note: str = "", fade: float = 1, normalize: bool = False) -> Case:
        inputs = delta_inputs(*shape, fade=fade, unit=not normalize)
        return _delta_case(f"{shape[0]} x {shape[1]}{note}", "FlashQLA", "chunk_gated_delta_rule", inputs, normalize)

    yield from map(case, DELTA_SHAPES)
    yield case(DELTA_SHAPES[-1], ", weak gates", fade=1e-3)
    yield case(DELTA_SHAPES[0], ", normalising", normalize=True)


def _kda_cases() -> Iterator[Case]:
    for batch, length in DELTA_SHAPES:
        yield _delta_case(f"{batch} x {length}", "FLA", "ops.kda.chunk_kda", delta_inputs(batch, length, kda=True))


def _decode_cases() -> Iterator[Case]:
    for batch in 64, 1:
        inputs = [*delta_inputs(batch, 1), normal(batch, VALUE_HEADS, HEAD_SIZE, HEAD_SIZE).float()]
        step = _delta_case(f"batch {batch}", "FLA", "ops.gated_delta_rule.fused_recurrent_gated_delta_rule", inputs)
        yield replace(step, name=f"{step.name}, in a graph", graph=True)
        if batch == 1:
            yield replace(step, name=f"{step.name}, host time")
        else:
            copy = _copying(*inputs, inputs[2], inputs[5])  # the results are as large as v and state
            yield Case(f"{step.name}, bandwidth", step.ours, "copy", copy, compare=False)


def _differentiated(case: Case, inputs: list[Any], work: float = 0) -> Case:
    """The backward passes of a case whose inputs require gradients. `work` is their operations over the forward's."""

    def output(call: Call) -> Any:
        return results[0] if isinstance(results := call(), tuple) else results

    def backward(call: Call) -> Call:
        return functools.partial(torch.autograd.grad, output(call), inputs, weights, retain_graph=True)

    weights = normal(*output(case.ours).shape)
    return replace(
        case, ours=backward(case.ours), theirs=case.theirs and backward(case.theirs), flops=case.flops * work
    )


def _backward_cases() -> Iterator[Case]:
    for (dim, length, group), causal in itertools.product(BACKWARD_SHAPES, (False, True)):
        shapes = [(TOKENS // length, length, CHANNELS // dim // sharers, dim) for sharers in (1, group, group)]
        inputs = [normal(*shape).requires_grad_() for shape in shapes]
        yield _differentiated(_attention_case(inputs, causal), inputs, 2.5)


def _delta_backward_cases() -> Iterator[Case]:
    batch, length = DELTA_SHAPES[0]
    for name, *peer in ("Gated DeltaNet", "FlashQLA", "chunk_gated_delta_rule"), ("KDA", "FLA", "ops.kda.chunk_kda"):
        inputs = [x.requires_grad_() for x in delta_inputs(batch, length, kda=name == "KDA")]
        yield _differentiated(_delta_case(f"{name}, {batch} x {length}", peer[0], peer[1], inputs), inputs)


SUITES = {
    "matmul": _matmul_cases,
    "attention": _attention_cases,
    "thin": _thin_cases,
    "variants": _variant_cases,
    "serving": _serving_cases,
    "delta": _delta_cases,
    "kda": _kda_cases,
    "decode": _decode_cases,
    "backward": _backward_cases,
    "delta_backward": _delta_backward_cases,
}


def environment() -> dict[str, Any]:
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}


def _graphed(call: Call) -> Call:
    """Replays many calls from a CUDA graph, and returns the last one's results."""
    call()  # compiles, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_GRAPH_CALLS):
            results = call()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def difference(ours: Any, theirs: Any) -> float:
    """The relative RMS difference of two arrays, or the largest over two tuples of them."""
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    return float(
        torch.stack([(a.float().flatten() - b.float().flatten()).norm() / b.float().norm() for a, b in pairs]).max()
    )


def _row(case: Case) -> dict[str, Any]:
    given = {"raddle": case.ours, "peer": case.theirs}
    calls = {name: _graphed(call) if case.graph else call for name, call in given.items() if call}
    row: dict[str, Any] = {"case": case.name, "peer": case.peer}
    if case.theirs and case.compare:
        row["difference"] = difference(calls["raddle"](), calls["peer"]())
        row["agrees"] = row["difference"] <= TOLERANCE
    for name, ms in race(calls).items():
        row[f"{name}_ms"] = ms / _GRAPH_CALLS if case.graph else ms
        if case.flops:
            row[f"{name}_tflops"] = case.flops / row[f"{name}_ms"] / 1e9
    if case.theirs:
        row["speedup"] = row["peer_ms"] / row["raddle_ms"]
    return row


def measure(suite: str) -> dict[str, Any]:
    """`speedup` is the peer's time over ours. A row whose peer is not installed has only our figures."""
    rows = [_row(case) for case in SUITES[suite]()]
    if any(row["peer"] != rows[0]["peer"] or "speedup" not in row for row in rows):
        return {"cases": rows}
    return {"peer": rows[0]["peer"], "cases": rows, "speedup": statistics.geometric_mean(x["speedup"] for x in rows)}


def as_table(suite: str, result: Mapping[str, Any]) -> Table:
    def cells(row: Mapping[str, Any]) -> list[str]:
        ours = [row["case"], f"{row['raddle_ms'] * 1e3:,.1f}"]
        if "peer_ms" not in row:
            return [*ours, f"{row['peer']} is not installed"]
        compared = f"{row['difference']:.1e}" if "difference" in row else ""
        return [*ours, row["peer"], f"{row['peer_ms'] * 1e3:,.1f}", f"{row['speedup']:.3f}", compared]

    if "raddle_tflops" in result["cases"][0]:
        return speed_table(suite, result)
    columns = ["case", "Raddle", "peer", "its time", "speedup", "difference"]
    return table(f"{suite}, µs", columns, map(cells, result["cases"]))
