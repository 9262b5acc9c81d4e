"""One sequence split over the ranks of torch.distributed, forwards and backwards.

    torchrun --nproc-per-node 2 examples/distributed/split_sequence.py

Each rank takes a GPU if there are enough, and otherwise the simulator.
"""

import os

import torch
import torch.distributed as dist

import raddle as rd


def shifted(x, by):
    """What the rank `by` places earlier in the ring has."""
    rank, ranks, got = dist.get_rank(), dist.get_world_size(), x.new_empty(x.shape)
    moves = [
        dist.P2POp(dist.isend, x.contiguous(), (rank + by) % ranks),
        dist.P2POp(dist.irecv, got, (rank - by) % ranks),
    ]
    for move in dist.batch_isend_irecv(moves):
        move.wait()
    return got


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return shifted(x, 1)

    @staticmethod
    def backward(_, gradient):
        return shifted(gradient, -1)


def attention(q, k, v):
    """Causal. Keys and values go round the ring, and the log-sum-exps weigh the parts."""
    parts, held = [rd.ops.attention(q, k, v, causal=True, return_lse=True)], torch.stack([k, v])
    for step in range(1, dist.get_world_size()):
        held = Shift.apply(held)
        seen = held if step <= dist.get_rank() else held[:, :, :0]  # every rank must take part in each backward shift
        parts.append(rd.ops.attention(q, *seen, return_lse=True))
    outs, lses = map(torch.stack, zip(*parts))
    return (outs * lses.softmax(0).mT[..., None]).sum(0).to(q.dtype)


class Receive(torch.autograd.Function):
    @staticmethod
    def forward(_, like):
        dist.recv(state := torch.empty_like(like), dist.get_rank() - 1)
        return state

    @staticmethod
    def backward(_, gradient):
        dist.send(gradient.contiguous(), dist.get_rank() - 1)


class Send(torch.autograd.Function):
    """The output passes through it, so that the backward pass comes this way."""

    @staticmethod
    def forward(ctx, out, state):
        ctx.shape = state.shape
        dist.send(state, dist.get_rank() + 1)
        return out.view_as(out)

    @staticmethod
    def backward(ctx, gradient):
        dist.recv(d_state := gradient.new_empty(ctx.shape, dtype=torch.float32), dist.get_rank() + 1)
        return gradient, d_state


def delta_rule(q, k, v, g, beta):
    """Each rank starts from the state that the one before it ends with."""
    like = torch.empty(len(v), v.shape[2], k.shape[3], v.shape[3], device=v.device, requires_grad=True)
    out, state = rd.ops.gated_delta_rule(q, k, v, g, beta, Receive.apply(like) if dist.get_rank() else None)
    return out if dist.get_rank() == dist.get_world_size() - 1 else Send.apply(out, state)


def difference(split, whole, inputs):
    """The largest, over this rank's part of the output and of the gradients."""

    def mine(x):
        return x.chunk(dist.get_world_size(), 1)[dist.get_rank()]

    def results(function, given, weights):
        leaves = [x.detach().requires_grad_() for x in given]
        (out := function(*leaves)).backward(weights)
        return [out.detach(), *(x.grad for x in leaves)]

    weights = torch.randn_like(inputs[2])
    pairs = zip(results(split, map(mine, inputs), mine(weights)), map(mine, results(whole, inputs, weights)))
    return max(float((a - b).float().norm() / b.float().norm()) for a, b in pairs)


if __name__ == "__main__":
    if on_gpus := torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 100 * dist.get_world_size(), 2, 64).bfloat16()
    g, beta, unit = -torch.rand(q.shape[:3]) / 50, torch.rand(q.shape[:3]), torch.nn.functional.normalize(k, dim=3)
    first = difference(attention, lambda *given: rd.ops.attention(*given, causal=True), [q, k, v])
    second = difference(delta_rule, lambda *given: rd.ops.gated_delta_rule(*given)[0], [q, unit, v, g, beta])
    print(
        f"rank {dist.get_rank()} differs from one process by {first:.1e} in attention, {second:.1e} in the delta rule"
    )
    dist.destroy_process_group()
