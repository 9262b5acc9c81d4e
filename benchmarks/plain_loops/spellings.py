"""Times other spellings of attention, of recurrences and of products with quantised weights, each beside a peer.

    python benchmarks/plain_loops/spellings.py [attention] [recurrences] [weights]

The kernels are those of the tests, which check their results. `ratio` is the peer's time over ours.
"""

import functools
import sys
from pathlib import Path

import torch
from loop_inputs import Inputs

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "passes"))

import test_attention_drafts as attention_drafts
import test_codes as codes
import test_recurrence_drafts as recurrence_drafts
from support import kernel_from

import raddle as rd
from raddle.cli.bench import cudnn_attention
from raddle.targets.nvidia.runtime.timer import race

make = Inputs("cuda")


def attention():
    """Causal attention beside the op, latent attention beside its usual spelling, and a backward pass beside cuDNN."""
    for step, loads in [("usual", "apart"), *attention_drafts.each_draft.args[1]]:
        sizes = (64, 4096) if loads == "apart" else (132, 1024)
        *inputs, tokens, out = attention_drafts.shapes(loads, *sizes)
        q, k, v = (make.normal(*shape) for shape in inputs)
        arguments = q, k, v, torch.rand(tokens, device=q.device).argsort().int(), make.blank(*out), 0.1
        if loads == "apart":
            peer = functools.partial(rd.ops.attention, q[:, :, None], k[:, :, None], v[:, :, None], True)
        else:
            peer = functools.partial(attention_drafts.draft("usual", "sliced"), *arguments)
        yield f"{step}, {loads}", functools.partial(attention_drafts.draft(step, loads), *arguments), peer

    q, k, v, d_out, dk, dv = (make.normal(64, 4096, 128) for _ in range(6))
    lse, delta = make.uniform(8, 9, 64, 4096), make.uniform(-1, 1, 64, 4096)
    dq = make.blank(*q.shape, dtype=torch.float32)
    leaves = [x[None].clone().requires_grad_() for x in (q, k, v)]
    out = cudnn_attention(*leaves, causal=True)
    yield (
        "backward",
        functools.partial(attention_drafts.backward, q, k, v, d_out, lse, delta, dq, dk, dv, 0.1),
        functools.partial(torch.autograd.grad, out, leaves, d_out[None], retain_graph=True),
    )


def recurrences():
    """Each on 4 x 4096 tokens and 32 heads. A delta rule's peer is the op, and any other's is a copy."""
    for kernel in recurrence_drafts.each_draft.args[1]:
        arrays = recurrence_drafts.arguments(kernel, 4, 4096, 32, _blank)
        q, k, v, g, beta, first, out, _ = arrays
        for array in q, k, v, first:
            array.normal_(std=array.shape[-1] ** -0.5)
        g.uniform_(-0.05, 0)
        beta.uniform_(0, 1)
        if kernel in recurrence_drafts.DELTA_RULES:
            peer = functools.partial(rd.ops.gated_delta_rule, q, k, v, g, beta, first)
        else:
            peer = make.copying(sum(array.nbytes for array in (q, k, v, out)))
        yield kernel.__name__, functools.partial(kernel, *arrays, 0.5), peer


def weights():
    """Each format in prefill and in decoding, beside cuBLAS on bf16 weights."""
    for name in codes.FORMATS:
        for rows, columns, BM, BK in (4096, 8192, 128, 64), (16, 28672, 16, 128):
            x, out, dense = make.normal(rows, 8192), make.blank(rows, columns), make.normal(columns, 8192)
            ours = functools.partial(_product(name), x, *_format_arrays(name, columns), out, BM=BM, BK=BK)
            yield f"{name}, {rows} rows", ours, functools.partial(torch.matmul, x, dense.T)


@functools.cache
def _product(name):
    return kernel_from(codes.HELPERS + codes.PRODUCT.format(codes.FORMATS[name]))


def _format_arrays(name, columns):
    """A format's weights, scales and zero points on the GPU. They repeat after 1,024 columns."""
    *repeated, last = (_tensor(array) for array in codes.arrays_of(name, 1024, 8192, rd.bfloat16))
    if name in ("gptq", "awq"):
        return [torch.cat([array] * (columns // 1024), dim=1) for array in (*repeated, last)]
    return [*(torch.cat([array] * (columns // 1024)) for array in repeated), last]


def _torch_type(dtype):
    return getattr(torch, dtype.name)


def _blank(shape, dtype):
    return make.blank(*shape, dtype=_torch_type(dtype))


def _tensor(array):
    return torch.from_numpy(array.view("uint8")).view(_torch_type(array.dtype)).to(make.device)


GROUPS = {group.__name__: group for group in (attention, recurrences, weights)}


def main(names):
    for group in names or GROUPS:
        for name, ours, peer in GROUPS[group]():
            ms = race({"ours": ours, "peer": peer})
            modelled = ours.func.compile(*ours.args, **ours.keywords).report()["modelled_seconds"] * 1e3
            ratios = f"ratio {ms['peer'] / ms['ours']:.2f}, modelled over measured {modelled / ms['ours']:.2f}"
            print(f"{group:12}{name:34}{ms['ours'] * 1e3:8.0f} us, {ratios}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
