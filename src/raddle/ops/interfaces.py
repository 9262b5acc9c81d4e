"""What a user sees of each op: its parameters, their types, and its documentation.

At run time every op is an `Operation`, whose `__call__` takes any arguments, since binding them would slow each call.
Type checkers and editors see these protocols instead, and `help` shows the docstring of their `__call__`.
tests/ops/test_interfaces.py checks that they agree with the ops.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from raddle.api.plan import Plan
from raddle.machines import Machine


class AnyArray(Protocol):
    """An array of numpy, torch or CuPy. For `plan` it may be an `rd.spec` too."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...


A = TypeVar("A", bound=AnyArray)  # an op's results are of the same library as its inputs
Scale = AnyArray | float | None
AnyMachine = str | os.PathLike[str] | Machine  # a name, the path of a TOML file, or what `rd.machine` returns
Choices = Mapping[str, Any]  # some or all of a schedule, such as {"cluster": 1} or `plan.schedule`


class MatmulOptions(TypedDict, total=False):
    """The keywords of `matmul`."""

    a_scale: Scale
    b_scale: Scale
    epilogue: Callable[..., Any] | None
    tables: tuple[AnyArray, ...]
    out_dtype: Any  # a type of numpy or torch, or its name
    tf32: bool
    out: AnyArray | None


class Matmul(Protocol):
    """The product of matrices, or of batches of them."""

    def __call__(self, a: A, b: A, *, machine: AnyMachine | None = None, **options: Unpack[MatmulOptions]) -> A:
        """Returns a @ b, summed in fp32, or exactly in int32 for integers.

        Args:
            a: [..., M, K], of float32, bfloat16, float16, an 8-bit float, int8 or uint8. Up to three axes in front are
                batches, which broadcast. It may be a transposed or strided view.
            b: [..., K, N], of the same type. The two 8-bit floats may be mixed, and so may int8 and uint8.
            a_scale: Multiplies the result. A number that is not negative, or a float32 array that broadcasts to
                [..., M, 1]. For 8-bit floats it may instead scale each 1 x 128 block of `a`, as [..., M, K / 128].
            b_scale: The same, but an array broadcasts to [..., 1, N]. If `a_scale` is for blocks, it scales each
                128 x 128 block of `b`, as [..., K / 128, N / 128]. The quotients are rounded up.
            epilogue: Elementwise tile code `f(x, *batch, i, j, *tables)` that gives what is stored. `x` is a tile of
                the scaled sums, `i` a column of their row indices, and `j` a row of their column indices.
                Define it once: each function object is compiled.
            tables: Arrays for the epilogue, such as a bias to be read as `bias[j]`.
            out_dtype: The result's type. By default it is the operands', or bfloat16 for those of 8 bits. Integers
                with no scale give int32.
            tf32: Whether float32 operands are cut down to 10 bits of fraction, which is faster. Other types ignore it.
            out: An array of the result's shape and type, which is filled and returned in place of a new one.
            machine: Run the code for this machine, such as "a100", in place of that for the arrays' GPU.

        docs/ops.md says more.
        """

    def plan(
        self,
        a: AnyArray,
        b: AnyArray,
        *,
        machine: AnyMachine | None = None,
        schedule: Choices | None = None,
        **options: Unpack[MatmulOptions],
    ) -> Plan:
        """Returns the plan of the main kernel. Arrays may be `rd.spec`s. `schedule` is for that kernel."""

    def run(
        self,
        a: A,
        b: A,
        *,
        machine: AnyMachine,
        port: str | None = None,
        schedule: Choices | None = None,
        **options: Unpack[MatmulOptions],
    ) -> A:
        """Returns the result for arrays on the CPU, from the C for a machine such as "virgo", run through a port."""


class AttentionOptions(TypedDict, total=False):
    """The keywords of `attention`, but for `return_lse`, which decides the type of its result."""

    window: tuple[int | None, int | None]
    softcap: float | None
    alibi: AnyArray | None
    sinks: AnyArray | None
    bias: AnyArray | None
    mask: AnyArray | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    tables: tuple[AnyArray, ...]
    offsets: AnyArray | None
    key_offsets: AnyArray | None
    lengths: AnyArray | None
    pages: AnyArray | None
    q_scale: Scale
    k_scale: Scale
    v_scale: Scale
    check: bool
    deterministic: bool
    out: AnyArray | None
    chosen: AnyArray | None
    chosen_block: int
    batch_invariant: bool
    dropout: float
    seed: AnyArray | None
    any_order: bool


class Attention(Protocol):
    """Softmax attention, with its variants, packed sequences, caches and fp8."""

    @overload
    def __call__(
        self,
        q: A,
        k: A,
        v: A,
        causal: bool = False,
        scale: float | None = None,
        *,
        return_lse: Literal[False] = False,
        machine: AnyMachine | None = None,
        **options: Unpack[AttentionOptions],
    ) -> A: ...

    @overload
    def __call__(
        self,
        q: A,
        k: A,
        v: A,
        causal: bool = False,
        scale: float | None = None,
        *,
        return_lse: Literal[True],
        machine: AnyMachine | None = None,
        **options: Unpack[AttentionOptions],
    ) -> tuple[A, A]: ...

    @overload
    def __call__(
        self,
        q: A,
        k: A,
        v: A,
        causal: bool = False,
        scale: float | None = None,
        *,
        return_lse: bool,
        machine: AnyMachine | None = None,
        **options: Unpack[AttentionOptions],
    ) -> A | tuple[A, A]: ...

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Returns softmax(scale * q @ k.T) @ v. A query that sees no key gives 0.

        Args:
            q: [batch, queries, heads, dim], of bfloat16 or float16, or of the 8-bit float that `k` and `v` are.
                A head size is up to 576, or 512 for gradients. It is fastest if it is a multiple of 8.
            k: [batch, keys, key heads, dim], of the type of `q` or an 8-bit float. Query head h uses key head
                h // (heads / key heads).
            v: Like `k`, but its head size may differ. If it is `k[..., :size]`, the two are read as one.
            causal: Each query sees no key after its own. The last query's own key is the last key.
            scale: Multiplies the scores. By default it is dim ** -0.5.
            return_lse: Return `(out, lse)`, with each query's log-sum-exp in fp32 as [batch, heads, queries].
            window: `(left, right)`: how many keys a query sees before its own, and after. None is no limit.
            softcap: A scaled score s becomes softcap * tanh(s / softcap).
            alibi: Slopes, as [heads] or [batch, heads]. A score loses the slope times its key's distance from the
                query's own.
            sinks: [heads]: one more score for each query, whose value is 0.
            bias: Is added to the scores. It broadcasts to [batch, heads, queries, keys].
            mask: Booleans that broadcast as `bias` does, and are true where a key is seen.
            score_mod: Elementwise tile code `f(s, b, h, i, j, *tables)` that gives new scores. `s` is a tile of
                scores, `b` the sequence, `h` the head, `i` a column of query indices and `j` a row of key indices.
                Define it once: each function object is compiled.
            mask_mod: Tile code `f(b, h, i, j, *tables)` that is true where a key is seen.
            tables: Arrays for those two functions.
            offsets: Integers, for packed queries. `q` and the results then have no batch axis, and sequence b has the
                queries from `offsets[b]` up to `offsets[b + 1]`.
            key_offsets: The same for `k` and `v`. With either, there is no `bias` or `mask`.
            lengths: Integers. `k` and `v` are then a cache, of which sequence b has the first `lengths[b]` keys.
            pages: Integers, with `lengths`. `k` and `v` are then [pages, page size, key heads, dim], and `pages[b]`
                lists the pages of sequence b.
            q_scale: Multiplies `q`, as fp8 needs. A number that is not negative, or a float32 array that broadcasts
                to [batch, key heads].
            k_scale: The same for `k`.
            v_scale: The same for `v`.
            check: Read and check the offsets, lengths and pages first, which waits for the GPU.
            deterministic: The gradients repeat every bit, as the output always does. That of a table is then refused.
            out: An array of the output's shape and type, which is filled and returned in place of a new one.
            chosen: Integers, as [batch, queries, entries] or [batch, queries, key heads, entries]. Each query sees only
                the keys in its list. An entry that is negative, or is past the last key, stands for none.
            chosen_block: An entry of `chosen` is the number of a block of so many keys.
            batch_invariant: Each query's result has the same bits whatever else is in the batch, however large the
                cache is, and however the queries are cut into calls. It is slower on small batches.
            dropout: The chance that each of the softmax's weights becomes 0. The others are divided by 1 - dropout.
            seed: An array of one int64, which decides the weights that are dropped. For tensors, it is by default
                drawn from torch's generator of their device. Other arrays need it.
            any_order: The gradients' last bits may vary from run to run at head sizes up to 64, as they do up to 128.
                That is faster. `deterministic` overrides it.
            machine: Run the code for this machine, such as "a100", in place of that for the arrays' GPU.

        docs/attention.md says more.
        """

    def plan(
        self,
        q: AnyArray,
        k: AnyArray,
        v: AnyArray,
        causal: bool = False,
        scale: float | None = None,
        *,
        machine: AnyMachine | None = None,
        schedule: Choices | None = None,
        return_lse: bool = False,
        **options: Unpack[AttentionOptions],
    ) -> Plan:
        """Returns the plan of the main kernel. Arrays may be `rd.spec`s. `schedule` is for that kernel."""

    def run(
        self,
        q: AnyArray,
        k: AnyArray,
        v: AnyArray,
        causal: bool = False,
        scale: float | None = None,
        *,
        machine: AnyMachine,
        port: str | None = None,
        schedule: Choices | None = None,
        return_lse: bool = False,
        **options: Unpack[AttentionOptions],
    ) -> Any:
        """Returns the results for arrays on the CPU, from the C for a machine such as "virgo", run through a port."""


class CacheOptions(TypedDict, total=False):
    """The keywords of `append_to_cache`."""

    k_scale: Scale
    v_scale: Scale
    check: bool
    offsets: AnyArray | None
    slots: AnyArray | None
    padding_slot: int | None
    cos: AnyArray | None
    sin: AnyArray | None
    positions: AnyArray | None
    interleaved: bool
    out: AnyArray | None


class AppendToCache(Protocol):
    """Writes new keys and values into the caches that `attention` reads."""

    def __call__(
        self,
        k_cache: A,
        v_cache: A,
        k: A,
        v: A,
        lengths: A | None = None,
        pages: A | None = None,
        *,
        machine: AnyMachine | None = None,
        **options: Unpack[CacheOptions],
    ) -> A | Any:
        """Writes `k` and `v` after each sequence's keys, converted to the caches' type. Returns the new lengths.

        With `slots` in place of `lengths`, it writes each token at its slot, and returns None.

        Args:
            k_cache: [batch, capacity, heads, dim], or [pages, page size, heads, dim]. It is updated in place.
            v_cache: Like `k_cache`, but its head size may differ.
            k: The new keys, as [batch, tokens, heads, dim]. With `offsets` or `slots` they have no batch axis.
            v: The new values, likewise.
            lengths: Integers: how many keys each sequence has so far. It is not changed.
            pages: Integers. `pages[b]` lists the pages of sequence b. No two sequences may append to one page.
            k_scale: `k` is divided by it, as an fp8 cache needs. A positive number, or a float32 array that
                broadcasts to [sequences, heads], or with `slots` to [tokens, heads].
            v_scale: The same for `v`.
            check: Read and check the lengths, pages, offsets, slots and positions first, which waits for the GPU.
            offsets: Integers, for packed tokens. Sequence b gets those from `offsets[b]` up to `offsets[b + 1]`.
            slots: Integers, one for each token. Slot s is place s % page size of page s // page size. A negative slot
                marks padding, which is not written.
            padding_slot: One more slot that marks padding, such as 0.
            cos: A rotary table, as [positions, pairs]. The first 2 * pairs channels of each key are rotated.
            sin: Its other half, of the same shape.
            positions: Integers: the row of the tables for each sequence's first new token, by default its length.
                With `slots` they are needed, and there is one for each token.
            interleaved: A pair is channels 2 i and 2 i + 1, in place of i and i + pairs.
            out: An array like `lengths`, which gets the new lengths and is returned in place of a new one.
            machine: Run the code for this machine, such as "a100", in place of that for the arrays' GPU.

        docs/attention.md says more.
        """

    def plan(
        self,
        k_cache: AnyArray,
        v_cache: AnyArray,
        k: AnyArray,
        v: AnyArray,
        lengths: AnyArray | None = None,
        pages: AnyArray | None = None,
        *,
        machine: AnyMachine | None = None,
        schedule: Choices | None = None,
        **options: Unpack[CacheOptions],
    ) -> Plan:
        """Returns the plan of the main kernel. Arrays may be `rd.spec`s. `schedule` is for that kernel."""

    def run(
        self,
        k_cache: A,
        v_cache: A,
        k: A,
        v: A,
        lengths: A | None = None,
        pages: A | None = None,
        *,
        machine: AnyMachine,
        port: str | None = None,
        schedule: Choices | None = None,
        **options: Unpack[CacheOptions],
    ) -> A | Any:
        """Returns the result for arrays on the CPU, from the C for a machine such as "virgo", run through a port."""


class DeltaOptions(TypedDict, total=False):
    """The keywords of `gated_delta_rule`."""

    scale: float | None
    heads: Literal["grouped", "tiled"]
    state_v_first: bool
    normalize_qk: bool
    beta_sigmoid: int
    lower_bound: float | None
    snapshots: int
    check: bool
    accepted: AnyArray | None
    checkpoint_slots: AnyArray | None
    checkpoint_every: int
    padding_slot: int | None
    round_state: bool
    out: AnyArray | None


class GatedDeltaRule(Protocol):
    """Gated DeltaNet, and KDA."""

    def __call__(
        self,
        q: A,
        k: A,
        v: A,
        g: A,
        beta: A,
        state: A | None = None,
        offsets: A | None = None,
        a_log: A | None = None,
        dt_bias: A | None = None,
        slots: A | None = None,
        *,
        machine: AnyMachine | None = None,
        **options: Unpack[DeltaOptions],
    ) -> tuple[A, ...]:
        """Returns the output and the final state of Gated DeltaNet, or of KDA if `g` has a gate for each key channel.

        For each sequence, value head and token, with a state S of [keys, values] in fp32:

            S = exp(g) S;   u = beta (v - S' k);   S = S + k u';   out = scale S' q

        Args:
            q: [batch, length, heads, dim], of bfloat16, float16 or float32. A head size is from 16 to 256. Its batch
                and its heads each divide those of `v`.
            k: Like `q`. Keys must have a norm of about 1, unless `normalize_qk` is set.
            v: [batch, length, value heads, dim], of the same type. Its head size may differ.
            g: The decay's natural logarithm, at most 0. [batch, length, value heads], or with a last axis of key
                channels for KDA.
            beta: [batch, length, value heads].
            state: The initial states, as [sequences, value heads, keys, values], or None for zeros. It is not
                changed unless there are `slots`.
            offsets: Integers, for sequences that are packed in one batch. They rise from 0 to the length, or less.
            a_log: One for each value head. It makes the gate -exp(a_log) softplus(g + dt_bias).
            dt_bias: Part of that gate, with the shape of one token of `g`.
            slots: Integers, one for each sequence. `state` is then a float32 pool, which is updated in place and
                returned. A negative slot marks padding, which starts from zeros and updates nothing. For speculative
                decoding they are [sequences, drafts], and the state after token i goes to `slots[n, i]`.
            scale: By default it is keys ** -0.5.
            heads: With "grouped", value head h uses head h // (value heads / heads). With "tiled" it uses h % heads.
            state_v_first: States are [..., values, keys].
            normalize_qk: Use x / sqrt(sum x^2 + 1e-6) for `q` and `k`.
            beta_sigmoid: If 1 or 2, use that multiple of sigmoid(beta).
            lower_bound: Makes the gate lower_bound sigmoid(exp(a_log) (g + dt_bias)). Both arrays are then optional.
            snapshots: Also return this many states, as a third result. Number s is that of s tokens before the end,
                or the initial one if there are fewer.
            check: Read and check the offsets and slots first, which waits for the GPU.
            accepted: Integers, with slots for drafts: how many of each sequence's tokens in the last call were
                accepted. It starts from `slots[n, accepted[n] - 1]`. By default each is 1.
            checkpoint_slots: Integers, as [sequences, checkpoints], with `slots`. The state after the first
                (j + 1) * checkpoint_every tokens of sequence n goes to slot `checkpoint_slots[n, j]` of the pool.
            checkpoint_every: A multiple of 64.
            padding_slot: One more slot that marks padding, such as 0.
            round_state: Allow a pool of bfloat16 or float16, to which each state is rounded when it is stored.
            out: An array of the output's shape and type, which is filled and returned in place of a new one.
            machine: Run the code for this machine, such as "a100", in place of that for the arrays' GPU.

        docs/ops.md says more.
        """

    def plan(
        self,
        q: AnyArray,
        k: AnyArray,
        v: AnyArray,
        g: AnyArray,
        beta: AnyArray,
        state: AnyArray | None = None,
        offsets: AnyArray | None = None,
        a_log: AnyArray | None = None,
        dt_bias: AnyArray | None = None,
        slots: AnyArray | None = None,
        *,
        machine: AnyMachine | None = None,
        schedule: Choices | None = None,
        **options: Unpack[DeltaOptions],
    ) -> Plan:
        """Returns the plan of the main kernel. Arrays may be `rd.spec`s. `schedule` is for that kernel."""

    def run(
        self,
        q: A,
        k: A,
        v: A,
        g: A,
        beta: A,
        state: A | None = None,
        offsets: A | None = None,
        a_log: A | None = None,
        dt_bias: A | None = None,
        slots: A | None = None,
        *,
        machine: AnyMachine,
        port: str | None = None,
        schedule: Choices | None = None,
        **options: Unpack[DeltaOptions],
    ) -> tuple[A, ...]:
        """Returns the results for arrays on the CPU, from the C for a machine such as "virgo", run through a port."""


class ConvOptions(TypedDict, total=False):
    """The keywords of `causal_conv`."""

    silu: bool
    accepted: AnyArray | None
    padding_slot: int | None
    check: bool
    out: AnyArray | None


class CausalConv(Protocol):
    """The short convolution that comes before a delta rule."""

    def __call__(
        self,
        x: A,
        weight: A,
        bias: A | None = None,
        state: A | None = None,
        offsets: A | None = None,
        slots: A | None = None,
        *,
        machine: AnyMachine | None = None,
        **options: Unpack[ConvOptions],
    ) -> tuple[A, A]:
        """Returns the output and the final state of a causal convolution of each channel.

        For each sequence, channel and token t, summed in fp32:

            out[t] = bias + weight[0] x[t - width + 1] + ... + weight[width - 1] x[t]

        Args:
            x: [batch, length, channels], of bfloat16, float16 or float32.
            weight: [channels, width], with a width from 2 to 8.
            bias: [channels].
            state: The inputs before each sequence's first token, oldest first, as [sequences, width - 1, channels].
                None stands for zeros. It is not changed unless there are `slots`.
            offsets: Integers, for sequences that are packed in one batch. They rise from 0 to the length, or less.
            slots: Integers, one for each sequence. `state` is then a pool, which is updated in place and returned.
                A negative slot marks padding, which starts from zeros and updates nothing.
            silu: Each output y becomes y sigmoid(y).
            accepted: Integers, with `slots`, for speculative decoding: how many of each sequence's tokens in the last
                call were accepted. The pool then needs width - 2 rows, and one more for each token of a sequence.
            padding_slot: One more slot that marks padding, such as 0.
            check: Read and check the offsets, slots and counts first, which waits for the GPU.
            out: An array of the output's shape and type, which is filled and returned in place of a new one.
            machine: Run the code for this machine, such as "a100", in place of that for the arrays' GPU.

        docs/ops.md says more.
        """

    def plan(
        self,
        x: AnyArray,
        weight: AnyArray,
        bias: AnyArray | None = None,
        state: AnyArray | None = None,
        offsets: AnyArray | None = None,
        slots: AnyArray | None = None,
        *,
        machine: AnyMachine | None = None,
        schedule: Choices | None = None,
        **options: Unpack[ConvOptions],
    ) -> Plan:
        """Returns the plan of the kernel. Arrays may be `rd.spec`s. `schedule` is for that kernel."""

    def run(
        self,
        x: A,
        weight: A,
        bias: A | None = None,
        state: A | None = None,
        offsets: A | None = None,
        slots: A | None = None,
        *,
        machine: AnyMachine,
        port: str | None = None,
        schedule: Choices | None = None,
        **options: Unpack[ConvOptions],
    ) -> tuple[A, A]:
        """Returns the results for arrays on the CPU, from the C for a machine such as "virgo", run through a port."""
