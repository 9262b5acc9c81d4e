"""The gated delta rule, for Gated DeltaNet (a gate per head) and KDA (a gate per key channel).

For each token:  S = exp(g) S;  u = beta (v - S' k);  S = S + k u';  out = scale S' q.

S' k is the state's prediction of v, and v less that is the residual. The arrays are:

    q, k                [batch, length, heads, keys]
    v, out              [batch, length, heads, values]
    g                   [batch, length, heads], or for KDA [batch, length, heads, keys]
    beta                [batch, length, heads]
    initial, final      [sequences, heads, keys, values], or the last two swapped
    offsets             [sequences + 1]; with them there is one batch, which they cut into sequences
    slots               with them the states are a pool, and these say which is whose; see kernels/slots.py
    a_log, dt_bias      [heads], and the shape of one token's g; with them g is yet to be activated

A work item has BV value channels of one head. It holds its state transposed, as [values, keys], so that each result is
the next product's left operand. A chunk has C tokens. Throughout, n is a sequence, h a head and t a token.

    recurrent.py    token by token
    chunked.py      chunk by chunk, with the arithmetic of one chunk in chunk.py
    cuts.py         decides where long sequences are cut into segments
    segments.py     finds the state at each cut, so that the segments can run side by side
    prepare.py      solves KDA's chunks beforehand, with the decays of gate_sums.py
    overflow.py     mends what overflowed in float16
    norms.py        normalises the queries and keys, for the kernels that cannot
    sweeps.py, gradients.py, finishing.py       the three steps of the backward pass
    channel_gradients.py                        KDA's form of the second
    splits.py                                   operands of two parts, for inputs that are not bfloat16
    segments_backwards.py                       finds the state's gradient at each cut
    arrays.py, head.py                          how the kernels read their arguments
"""
