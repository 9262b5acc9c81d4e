"""Rotary embeddings, as a product of complex numbers in float64."""

import numpy as np


def tables(rows, pairs, dtype=np.float32):
    """The cosines and sines of random angles."""
    angles = np.random.default_rng([rows, pairs]).uniform(0, 2 * np.pi, (rows, pairs))
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def turned(x, cos, sin, positions, interleaved):
    """`x` is [..., heads, dim], and `positions` has the shape of its first axes."""
    x, pairs = np.array(x, np.float64), cos.shape[1]
    real, imaginary = (np.s_[: 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
    if not interleaved:
        real, imaginary = np.s_[:pairs], np.s_[pairs : 2 * pairs]
    turns = (np.float64(cos) + 1j * np.float64(sin))[positions]
    product = (x[..., real] + 1j * x[..., imaginary]) * turns[..., None, :]
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x
