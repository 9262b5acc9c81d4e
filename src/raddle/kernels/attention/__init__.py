"""Attention: softmax(scale Q K') V, for each head of each sequence.

    forward.py      the loop
    shares.py       the same loop for few queries, on equal shares of a batch's keys
    slices.py       on slices of the keys of prompts' short chunks
    chosen.py       and on a list of keys for each query
    copies.py       copies of keys that are slow to read where they are
    backward.py     the gradients of the queries, keys, values and sinks
    learned.py      and those of a bias, slopes or a table
    cache.py        the other kernels of decoding

    grid.py         how the queries are cut into work items
    item.py         which queries and keys a work item has, and how it reads them
    pages.py        where a key lies in a cache
    scores.py       what becomes of the products of queries and keys
    dropout.py      which weights are dropped
    block_mask.py   which tiles of keys a mask leaves

A tile has BM queries or BN keys. Throughout, b is a sequence, h a head, i a tile of queries and n a tile of keys.
"""

from raddle.kernels.attention.forward import attention

__all__ = ["attention"]
