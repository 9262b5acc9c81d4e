"""The suite of Gated DeltaNet on packed sequences."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from raddle import ops
from raddle.cli import bench
from raddle.cli.bench import Call, Case, Peer

PACKINGS = [[(4, 4096)], [(1, 16384), (31, 128)]]  # each lists how many sequences have which length

_FLASHINFER = Peer("FlashInfer", "flashinfer.gdn_prefill", "chunk_gated_delta_rule")
_FLA = Peer("FLA", "fla.ops.gated_delta_rule", "chunk_gated_delta_rule")


def packed_cases() -> Iterator[Case]:
    """Yields each packing beside FlashInfer, or beside FLA if only that is installed."""
    has_only_fla = _FLA.is_installed() and not _FLASHINFER.is_installed()
    peer, prepare = (_FLA, _fla) if has_only_fla else (_FLASHINFER, _flashinfer)
    for packing in PACKINGS:
        ends = [0, *itertools.accumulate(length for count, length in packing for _ in range(count))]
        q, k, v, g, beta = inputs = bench.delta_inputs(1, ends[-1])
        offsets = torch.tensor(ends, dtype=torch.int64, device=q.device)
        ours = functools.partial(ops.gated_delta_rule, q, k, v, g, beta, offsets=offsets, check=False)
        alone = Case(" and ".join(f"{count} x {length}" for count, length in packing), ours, peer.name, None)
        yield alone.with_peer(functools.partial(prepare, inputs, offsets)) if peer.is_installed() else alone


def _flashinfer(inputs: list[Any], offsets: Any) -> Call:
    """Returns FlashInfer's call. It has no batch axis, takes the decay and not its logarithm, and transposes states."""
    q, k, v, g, beta = (x[0] for x in inputs)
    function, decay = _FLASHINFER.load(), g.exp()

    def call() -> tuple[Any, Any]:
        out, states = function(q=q, k=k, v=v, g=decay, beta=beta, cu_seqlens=offsets, output_final_state=True)
        return out, states.transpose(2, 3)

    return call


def _fla(inputs: list[Any], offsets: Any) -> Call:
    """Returns FLA's call."""
    arrays = dict(zip(["q", "k", "v", "g", "beta"], inputs))
    return functools.partial(_FLA.load(), **arrays, cu_seqlens=offsets, output_final_state=True)
