"""The cases of test_sharded.py. Each rank runs this file, and writes down how every case went.

A case compares an op on DTensors with the same op on the whole tensors. All ranks draw the same random numbers.
"""

import datetime
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils import _pytree as pytree

import raddle as rd
from raddle.compat import fla, flash_attn
from raddle.compat.sdpa import scaled_dot_product_attention
from raddle.ops import attention, causal_conv, gated_delta_rule, matmul

WHOLE, SUM = Replicate(), Partial()
GROUPS = {"quick": [], "more": [], "compiled": [], "four ranks": []}


def case(group):
    def register(function):
        GROUPS[group].append(function)
        return function

    return register


def normal(*shape, dtype=torch.float16, trained=True):
    return torch.randn(shape).to(dtype).requires_grad_(trained)


def qkv(batch=2, heads=4, key_heads=2, length=8, trained=True):
    counts = {"q": heads, "k": key_heads, "v": key_heads}
    return {name: normal(batch, length, count, 16, trained=trained) for name, count in counts.items()}


def delta_inputs(batch=2, heads=4, key_heads=2, trained=True):
    given = qkv(batch, key_heads, key_heads, trained=trained) | {"v": normal(batch, 8, heads, 16, trained=trained)}
    gates = {name: normal(batch, 8, heads, dtype=torch.float32, trained=trained) for name in ("g", "beta")}
    by_head = {name: normal(heads, dtype=torch.float32, trained=trained) for name in ("a_log", "dt_bias")}
    return given | gates | by_head | {"normalize_qk": True, "beta_sigmoid": 1}


def spread(x, mesh, placements):
    """The tensor as a DTensor. A number stands for `Shard` of that axis. Partial's parts differ between ranks."""
    placements = placements if isinstance(placements, list) else [placements]
    placements = [Shard(each) if isinstance(each, int) else each for each in placements]
    whole = x.detach().clone()
    if placements == [SUM]:
        is_own = torch.arange(x.shape[-1]) % mesh.size() == mesh.get_local_rank()
        return DTensor.from_local(whole * is_own, mesh, placements).requires_grad_(x.requires_grad)
    return distribute_tensor(whole, mesh, placements).requires_grad_(x.requires_grad)


def sharded(given, mesh, **placements):
    """A copy of the arguments, with DTensors for those that have placements. `qkv` stands for all three."""
    if "qkv" in placements and "qkv" not in given:
        placements = dict.fromkeys("qkv", placements.pop("qkv")) | placements
    copies = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), given)
    for name, own in placements.items():
        copies[name] = pytree.tree_map(lambda x, own=own: spread(x, mesh, own), given[name])
    return copies


def assert_close(found, expected, what=""):
    found = found.full_tensor() if isinstance(found, DTensor) else found
    assert found.shape == expected.shape and found.dtype == expected.dtype, what
    error = (found.float() - expected.float()).norm() / expected.float().norm()
    assert error < 0.01, f"{what} is off by {error:.3f}"


def agree(op, given, mesh, distributed_op=None, **placements):
    """Compares the results, and the gradients of all that need them. Returns the results that are DTensors."""
    theirs, ours = sharded(given, mesh), sharded(given, mesh, **placements)
    expected, found = pytree.tree_leaves(op(**theirs)), pytree.tree_leaves((distributed_op or op)(**ours))
    for number, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert isinstance(x, DTensor)
        assert_close(x, y, f"result {number}")
    trained = [name for name, x in given.items() if getattr(x, "requires_grad", False)]
    if trained:
        weights = [torch.randn_like(x) for x in expected]
        torch.autograd.backward(expected, weights)
        torch.autograd.backward([x.full_tensor() for x in found], weights)
    for name in trained:
        assert type(ours[name].grad) is type(ours[name])
        assert_close(ours[name].grad, theirs[name].grad, f"the gradient of {name}")
    return found


def refuses(message, op, given, mesh, **placements):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        op(**sharded(given, mesh, **placements))


def by_position(s, b, h, i, j, table):
    return s * table[b, h]


def later_for_later_heads(b, h, i, j, table):
    return j <= i + h + 2 * b


def with_indices(x, batch, i, j, table):
    return x * table[batch, i, j]


def with_functions(batch=2, heads=4, **sizes):
    functions = {"score_mod": by_position, "mask_mod": later_for_later_heads, "tables": (torch.randn(batch, heads),)}
    return qkv(batch, heads, **sizes) | functions


# Attention.


@case("quick")
def attention_by_heads_with_arrays_of_every_placement(mesh):
    arrays = {"sinks": normal(4, dtype=torch.float32), "alibi": torch.rand(4), "bias": torch.randn(2, 4, 8, 8)}
    given = qkv() | arrays | {"mask": torch.rand(2, 1, 8, 8) < 0.8, "return_lse": True}
    out, lse = agree(attention, given, mesh, qkv=2, alibi=0, bias=3, mask=WHOLE)
    assert (out.placements, lse.placements) == ((Shard(2),), (Shard(1),))


@case("more")
def attention_by_an_uneven_batch_sums_the_gradient_of_sinks(mesh):
    given = qkv(batch=3) | {"sinks": normal(4, dtype=torch.float32), "alibi": torch.rand(3, 4)}
    agree(attention, given, mesh, qkv=0, sinks=WHOLE)


@case("quick")
def functions_see_the_whole_batch_and_all_heads(mesh):
    agree(attention, with_functions(trained=False), mesh, qkv=2, tables=1)
    agree(attention, with_functions(trained=False), mesh, qkv=0)


@case("more")
def functions_have_gradients(mesh):
    agree(attention, with_functions(), mesh, qkv=2)


@case("more")
def key_heads_that_are_shared_or_uneven(mesh):
    agree(attention, qkv(key_heads=1), mesh, q=2, k=WHOLE, v=WHOLE)
    agree(attention, qkv(key_heads=1), mesh, qkv=2)
    agree(attention, qkv(), mesh, q=2, k=WHOLE, v=WHOLE)
    agree(attention, qkv(heads=3, key_heads=3), mesh, qkv=2)


@case("more")
def a_rank_with_no_sequences(mesh):
    agree(attention, qkv(batch=1) | {"sinks": normal(4, dtype=torch.float32)}, mesh, qkv=0)
    agree(gated_delta_rule, delta_inputs(batch=1), mesh, qkv=0)
    agree(matmul, {"a": normal(1, 1), "b": normal(1, 16)}, mesh, a=0, b=WHOLE)
    agree(matmul, {"a": normal(8, 1), "b": normal(1, 16)}, mesh, a=1, b=0)


@case("more")
def partial_and_replicated_operands(mesh):
    agree(attention, qkv(), mesh, q=SUM, k=2, v=2)
    agree(attention, qkv(key_heads=1), mesh, q=2, k=SUM, v=SUM)
    agree(attention, qkv() | {"sinks": normal(4, dtype=torch.float32)}, mesh, qkv=WHOLE, sinks=0)


@case("more")
def packed_sequences_by_heads(mesh):
    offsets = torch.tensor([0, 3, 8])
    given = {name: x[0] for name, x in qkv().items()} | {"offsets": offsets, "key_offsets": offsets}
    agree(attention, given | {"alibi": torch.rand(2, 4), "return_lse": True}, mesh, qkv=1, offsets=WHOLE)


@case("more")
def caches_scales_and_chosen_keys(mesh):
    given = qkv(trained=False) | {"lengths": torch.tensor([8, 5]), "k_scale": torch.rand(2, 2), "v_scale": 0.5}
    paged = given | {"pages": torch.tensor([[1], [0]])}
    agree(attention, given, mesh, qkv=0)
    agree(attention, paged, mesh, qkv=2)
    agree(attention, paged, mesh, q=0, k=WHOLE, v=WHOLE)
    refuses("a paged cache only over the heads", attention, paged, mesh, qkv=0)
    for shape in (2, 8), (2, 8, 2):
        agree(attention, qkv(trained=False) | {"chosen": torch.rand(*shape, 8).argsort()[..., :3]}, mesh, qkv=2)


@case("quick")
def what_cannot_be_split_is_refused(mesh):
    given = qkv(trained=False)
    refuses("q is sharded over axis 1, but it can be sharded only over the batch", attention, given, mesh, qkv=1)
    refuses("shards k over the batch, but an earlier operand over the heads", attention, given, mesh, q=2, k=0, v=0)
    refuses("k must be one too", attention, given, mesh, q=2)
    refuses("q must be one too", attention, with_functions(), mesh, tables=0)
    refuses("groups of 2, but one rank has those from 0 up to 3", attention, qkv(heads=6, key_heads=3), mesh, qkv=2)
    refuses("leaves a rank with none", attention, qkv(heads=1, key_heads=1), mesh, qkv=2)
    refuses("sinks has 2 along axis 0", attention, given | {"sinks": torch.zeros(2)}, mesh, qkv=2)
    packed = {name: x[0] for name, x in given.items()} | dict.fromkeys(["offsets", "key_offsets"], torch.tensor([0, 8]))
    refuses("packed sequences can be sharded only over the heads", attention, packed, mesh, qkv=0)
    tiled = delta_inputs() | {"heads": "tiled"}
    refuses("not over heads that are tiled", gated_delta_rule, tiled, mesh, qkv=2)
    product = {"a": normal(2, 8, 16), "b": normal(16, 8)}
    refuses("needs whole sums", matmul, product | {"epilogue": with_indices}, mesh, a=2, b=0)
    refuses("cannot give torch.float8", matmul, product | {"out_dtype": torch.float8_e4m3fn}, mesh, a=2, b=0)
    caches = {"k_cache": given["k"], "v_cache": given["v"], "k": given["k"], "v": given["v"]}
    refuses("takes no DTensors", rd.ops.append_to_cache, caches, mesh, k_cache=2, v_cache=2, k=2, v=2)

    other = init_device_mesh("cpu", (1, 2))
    with pytest.raises(ValueError, match="one mesh"):
        attention(**sharded(given, mesh, q=2, k=2) | {"v": spread(given["v"], other, [WHOLE, 2])})
    odd = torch.zeros(1 + 2 * mesh.get_local_rank(), 8, 2, 16, dtype=torch.float16)
    odd = DTensor.from_local(odd, mesh, [Shard(0)], shape=torch.Size([4, 8, 2, 16]), stride=odd.stride())
    with pytest.raises(ValueError, match="uneven shards must be cut"):
        attention(odd, odd, odd)
    with pytest.raises(TypeError, match="this DTensor has no memory of its own"):
        attention.plan(odd, odd, odd)


@case("more")
def out_is_written_only_where_it_lies(mesh):
    given = qkv(trained=False) | {"out": torch.zeros(2, 8, 4, 16, dtype=torch.float16)}
    ours = sharded(given, mesh, qkv=2, out=2)
    version = ours["out"]._version
    assert attention(**ours) is ours["out"] and ours["out"]._version > version
    assert_close(ours["out"], attention(**given))
    refuses("writes out in place", attention, given, mesh, qkv=2, out=WHOLE)
    refuses("writes out in place", attention, given, mesh, qkv=2)


@case("quick")
def the_result_of_a_collective_is_waited_for(mesh):
    a, b = normal(8, 16, trained=False), normal(16, 8, trained=False)
    gathered = spread(a, mesh, 0).redistribute(placements=[WHOLE], async_op=True).to_local()
    assert isinstance(gathered, AsyncCollectiveTensor)
    assert_close(matmul(gathered, b), matmul(a, b))


@case("more")
def the_gradients_of_shared_terms_are_summed(mesh):
    terms = {"bias": normal(1, 4, 8, 8, dtype=torch.float32), "alibi": torch.rand(4).requires_grad_()}
    agree(attention, qkv() | terms, mesh, qkv=0, bias=WHOLE)
    agree(attention, qkv() | terms, mesh, qkv=2, alibi=0)

    def with_table(table, **given):
        return attention(**given, score_mod=by_position, tables=(table,))

    agree(with_table, qkv() | {"table": normal(2, 4, dtype=torch.float32)}, mesh, qkv=2)


def drops_as_it_should(op, mesh):
    """With equal scores and these values, each sequence's and head's output shows which weights were kept."""
    zeros = torch.zeros(2, 16, 2, 16, dtype=torch.float16)
    given = {"q": zeros, "k": zeros, "v": (zeros + torch.eye(16)[:, None]).half().requires_grad_()}

    def kept(placement, torch_seed, **options):
        ours = sharded(given, mesh, qkv=placement)
        torch.manual_seed(torch_seed)
        out = op(**ours, dropout=0.5, **options)
        out.to_local().sum().backward()
        assert_close(ours["v"].grad.to_local()[..., 0], out.to_local().sum(1).mT)  # the same weights were dropped
        of_each_rank = [None] * mesh.size()
        dist.all_gather_object(of_each_rank, (out.to_local() > 0).tolist())
        return of_each_rank

    first, second = kept(2, torch_seed=1)
    assert first != second and kept(2, torch_seed=1) == [first, second] != kept(2, torch_seed=2)
    first, second = kept(0, torch_seed=1, seed=torch.tensor([5]))
    assert first != second and kept(0, torch_seed=2, seed=torch.tensor([5])) == [first, second]
    first, second = kept(WHOLE, torch_seed=mesh.get_local_rank())
    assert first == second


@case("more")
def dropout_differs_between_shards_and_not_between_replicas(mesh):
    drops_as_it_should(attention, mesh)


# The other ops.


@case("more")
def the_delta_rule_by_heads_and_by_the_batch(mesh):
    given = delta_inputs() | {"state": normal(2, 4, 16, 16, dtype=torch.float32)}
    agree(gated_delta_rule, given, mesh, qkv=2, g=2, beta=2, state=1, a_log=0)
    agree(gated_delta_rule, given, mesh, qkv=0, g=0, beta=0, a_log=WHOLE, dt_bias=0)
    agree(gated_delta_rule, delta_inputs(key_heads=1) | {"heads": "tiled"}, mesh, q=WHOLE, k=WHOLE, v=2)


@case("more")
def the_delta_rule_with_shared_keys_gates_by_channel_and_snapshots(mesh):
    given = delta_inputs(batch=4, trained=False) | {"g": torch.randn(4, 8, 4, 16), "dt_bias": torch.randn(4, 16)}
    given |= {"q": given["q"][:2], "k": given["k"][:1], "snapshots": 2}
    agree(gated_delta_rule, given, mesh, q=0, k=WHOLE, v=0)
    agree(gated_delta_rule, given, mesh, qkv=2)


@case("more")
def pools_are_updated_in_place(mesh):
    packing = {"offsets": torch.tensor([0, 3, 8]), "slots": torch.tensor([2, 0])}
    given = delta_inputs(batch=1, trained=False) | packing | {"state": torch.randn(3, 4, 16, 16)}
    agree(gated_delta_rule, given, mesh, qkv=2, state=1)
    refuses("writes state in place", gated_delta_rule, given, mesh, qkv=2)
    given = {"x": torch.randn(2, 8, 6), "weight": torch.randn(6, 4), "state": torch.randn(3, 3, 6)}
    given["slots"] = packing["slots"]
    agree(causal_conv, given, mesh, x=2, state=2)
    refuses("with offsets or slots", causal_conv, given, mesh, x=0, state=WHOLE)


@case("more")
def the_convolution_by_channels_and_by_the_batch(mesh):
    shapes = {"x": (2, 8, 7), "weight": (7, 4), "bias": (7,), "state": (2, 3, 7)}
    given = {name: normal(*shape) for name, shape in shapes.items()}
    agree(causal_conv, given, mesh, x=2, weight=0)
    agree(causal_conv, given, mesh, x=0, weight=0, bias=WHOLE, state=0)


@case("more")
def products_along_each_axis(mesh):
    given = {"a": normal(2, 9, 16), "b": normal(16, 8)}
    for a, b, expected in (0, WHOLE, Shard(0)), (1, WHOLE, Shard(1)), (WHOLE, 1, Shard(2)), (2, 0, SUM):
        (c,) = agree(matmul, given, mesh, a=a, b=b)
        assert c.placements == (expected,)


@case("more")
def a_partial_product_gets_the_whole_of_a_partial_gradient(mesh):
    given = {"a": normal(8, 16), "b": normal(16, 8), "c": normal(8, 16)}
    agree(lambda a, b, c: matmul(matmul(a, b), c), given, mesh, a=1, b=0, c=1)
    ours, gradient = sharded(given, mesh, a=1, b=0), normal(8, 8, trained=False)
    matmul(ours["a"], ours["b"]).backward(spread(gradient, mesh, SUM))
    matmul(ours["a"], ours["b"]).mul_(2).full_tensor().backward(gradient)
    assert_close(ours["a"].grad, 3 * gradient @ given["b"].T)


@case("more")
def epilogues_and_scales(mesh):
    given = {"a": normal(2, 8, 16), "b": normal(16, 8), "a_scale": torch.rand(8, 1), "b_scale": torch.rand(2, 1, 8)}
    agree(matmul, given, mesh, a=2, b=0)
    given |= {"epilogue": with_indices, "tables": (torch.randn(2, 8, 8),)}
    for a, b in (0, WHOLE), (1, WHOLE), (WHOLE, 1):
        agree(matmul, given, mesh, a=a, b=b)


@case("more")
def scales_of_blocks(mesh):
    def product(k, n):
        a, b = (normal(*shape, dtype=torch.float8_e4m3fn, trained=False) for shape in ((8, k), (k, n)))
        return {"a": a, "b": b, "a_scale": torch.rand(8, k // 128), "b_scale": torch.rand(k // 128, n // 128)}

    def as_bytes(a, b, **scales):  # gloo sends no 8-bit floats
        return matmul(*[reinterpreted(x) for x in (a, b)], **scales)

    def reinterpreted(x):
        if isinstance(x, DTensor):
            return DTensor.from_local(reinterpreted(x.to_local()), mesh, x.placements)
        return x.view(torch.float8_e4m3fn)

    def in_bytes(given):
        return given | {name: given[name].view(torch.uint8) for name in "ab"}

    for a, b in (0, WHOLE), (WHOLE, 1), (1, 0):
        agree(as_bytes, in_bytes(product(256, 256)), mesh, a=a, b=b)
    refuses("groups of 128", as_bytes, in_bytes(product(384, 256)), mesh, a=1, b=0)


# The drop-ins, and whole models.


@case("more")
def sdpa_by_heads(mesh):
    given = {"query": normal(2, 4, 8, 16), "key": normal(2, 2, 8, 16), "value": normal(2, 2, 8, 16)}
    given |= {"attn_mask": torch.rand(8, 8) < 0.8, "enable_gqa": True}
    (out,) = agree(scaled_dot_product_attention, given, mesh, query=1, key=1, value=1)
    assert out.placements == (Shard(1),)


@case("more")
def sdpa_with_other_shapes(mesh):
    for batch, axis in ((3, 3), 0), ((3, 3), 1), ((2,), 0), ((2, 1, 2), 0), ((1, 2, 2), 2), ((1, 2), 1):
        given = {"query": normal(*batch, 6, 16), "key": normal(*batch, 8, 16), "value": normal(*batch, 8, 16)}
        placements = dict.fromkeys(given, axis)
        (out,) = agree(scaled_dot_product_attention, given | {"is_causal": True}, mesh, **placements)
        assert out.placements == (Shard(axis),), (batch, axis)


@case("more")
def the_other_drop_ins(mesh):
    agree(flash_attn.flash_attn_func, qkv() | {"causal": True, "alibi_slopes": torch.rand(4)}, mesh, qkv=2)
    agree(flash_attn.flash_attn_qkvpacked_func, {"qkv": normal(2, 8, 3, 2, 16)}, mesh, qkv=3)
    inputs = delta_inputs()
    given = {name: inputs[name] for name in ("q", "k", "v", "g", "beta", "dt_bias")} | {"A_log": inputs["a_log"]}
    flags = "output_final_state", "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"
    agree(fla.chunk_gated_delta_rule, given | dict.fromkeys(flags, True), mesh, qkv=2, g=2, beta=2, A_log=0)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (torch.nn.Linear(32, 32, bias=False, dtype=torch.float16) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def trains_alike(by_heads=None, by_batch=None, use_local_output=True, compiled=False):
    whole, ours = Block(), Block()
    ours.load_state_dict(whole.state_dict())
    x, gradient = normal(2, 8, 32, trained=False), normal(2, 8, 32, trained=False)
    expected = whole(x)
    expected.backward(gradient)
    if by_heads:
        plan = {name: ColwiseParallel(use_local_output=use_local_output) for name in "qkv"}
        parallelize_module(ours, by_heads, plan | {"out": RowwiseParallel()})
    if by_batch:
        fully_shard(ours, mesh=by_batch)
        x, expected, gradient = (each.chunk(2)[by_batch.get_local_rank()] for each in (x, expected, gradient * 2))
    found = (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours)(x)
    assert_close(found, expected)
    found.backward(gradient)
    for (name, weight), other in zip(ours.named_parameters(), whole.parameters()):
        assert_close(weight.grad, other.grad, name)


@case("more")
def tensor_parallelism(mesh):
    trains_alike(by_heads=mesh, use_local_output=True)
    trains_alike(by_heads=mesh, use_local_output=False)


@case("more")
def fsdp(mesh):
    trains_alike(by_batch=mesh)


@case("more")
def autocast(mesh):
    with torch.autocast("cpu", torch.float16):
        given = {"a": normal(8, 16, dtype=torch.float32), "b": normal(16, 8, dtype=torch.float32)}
        (c,) = agree(matmul, given, mesh, a=WHOLE, b=1)
    assert c.dtype == torch.float16


def agree_compiled(op, given, mesh, **placements):
    torch.compiler.reset()
    compiled = torch.compile(lambda **given: op(**given), backend="aot_eager", fullgraph=True)
    agree(op, given, mesh, compiled, **placements)
    return compiled


@case("compiled")
def compiled_tensor_parallelism(mesh):
    trains_alike(by_heads=mesh, use_local_output=False, compiled=True)


@case("compiled")
def compiled_attention_with_changing_sizes(mesh):
    sinks = {"sinks": normal(4, dtype=torch.float32)}
    compiled = agree_compiled(attention, qkv() | sinks, mesh, qkv=0)
    agree(attention, qkv(batch=4, length=12) | sinks, mesh, compiled, qkv=0)


@case("compiled")
def compiled_uneven_shards(mesh):
    agree_compiled(attention, qkv(batch=3, trained=False), mesh, qkv=0)


@case("compiled")
def compiled_functions(mesh):
    def scaled_by(factor):
        return lambda s, b, h, i, j, table: s * table[b, h] * factor

    given = with_functions()
    compiled = agree_compiled(attention, given | {"score_mod": scaled_by(1.0)}, mesh, qkv=2)
    agree(attention, given | {"score_mod": scaled_by(2.0)}, mesh, compiled, qkv=2)


@case("compiled")
def compiled_products_and_delta_rule(mesh):
    agree_compiled(matmul, {"a": normal(8, 16), "b": normal(16, 8)}, mesh, a=1, b=0)
    given = {"a": normal(8, 16), "b": normal(16, 8), "c": normal(8, 16)}
    agree_compiled(lambda a, b, c: matmul(matmul(a, b), c), given, mesh, a=1, b=0, c=1)
    agree_compiled(gated_delta_rule, delta_inputs(), mesh, qkv=2)


@case("compiled")
def compiled_pool(mesh):
    given = {"x": torch.randn(2, 8, 6), "weight": torch.randn(6, 4), "state": torch.randn(3, 3, 6)}
    agree_compiled(causal_conv, given | {"slots": torch.tensor([2, 0])}, mesh, x=2, state=2)


@case("compiled")
def compiled_dropout(mesh):
    drops_as_it_should(torch.compile(lambda **given: attention(**given), backend="aot_eager", fullgraph=True), mesh)


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("batch", "heads"))


@case("four ranks")
def attention_on_a_square(mesh):
    given = with_functions(batch=3) | {"sinks": normal(4, dtype=torch.float32), "bias": torch.randn(3, 4, 8, 8)}
    agree(attention, given, square(), qkv=[0, 2])
    agree(attention, given, square(), qkv=[WHOLE, 2], sinks=[0, WHOLE])


@case("four ranks")
def more_ranks_than_key_heads(mesh):
    given = with_functions(heads=8) | {"sinks": normal(8, dtype=torch.float32)}
    agree(attention, given, mesh, q=2, k=WHOLE, v=WHOLE)
    agree(attention, given, square(), q=[2, 2], k=[2, WHOLE], v=[2, 2])


@case("four ranks")
def the_other_ops_on_a_square(mesh):
    agree(gated_delta_rule, delta_inputs(), square(), qkv=[0, 2], a_log=[WHOLE, 0])
    given = {"a": normal(9, 18), "b": normal(18, 8)}
    for a, b in ([0, WHOLE], [WHOLE, 1]), ([0, 1], [WHOLE, 0]), ([1, 1], [0, 0]), ([0, 0], [WHOLE, WHOLE]):
        agree(matmul, given, square(), a=a, b=b)


@case("four ranks")
def fsdp_with_tensor_parallelism(mesh):
    both = square()
    trains_alike(both["heads"], both["batch"], use_local_output=True)
    trains_alike(both["heads"], both["batch"], use_local_output=False)


def main(group, folder, rank, ranks):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(seconds=40))
    mesh, outcomes = init_device_mesh("cpu", (ranks,)), {}
    for function in GROUPS[group]:
        torch.manual_seed(0)
        try:
            function(mesh)
            outcomes[function.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[function.__name__] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
