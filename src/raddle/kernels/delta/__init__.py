"""The gated delta rule, for Gated DeltaNet (a gate per head) and KDA (a gate per key channel).

For each token:  S = exp(g) S;  u = beta (v - S' k);  S = S + k u';  out = scale S' q.

Arrays are [batch, length, heads, ...], or one batch that `offsets` cuts into sequences. A work item has BV value
channels of one head, and holds its state transposed, so that each result is the next product's left operand.
"""
