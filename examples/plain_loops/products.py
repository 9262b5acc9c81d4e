"""Matrix products whose operands are quantised or gathered, as first drafts. See README.md in this folder."""

import raddle as rd


@rd.kernel
def fp8_blockwise(
    a: rd.Array, b: rd.Array, sa: rd.Array, sb: rd.Array, c: rd.Array, *, BM: int = 128, BN: int = 128
) -> None:
    """a @ b.T in fp8, with a scale for each 1 x 128 of a and each 128 x 128 of b."""
    for i, j in rd.parallel(rd.cdiv(a.shape[0], BM), rd.cdiv(b.shape[0], BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        acc = rd.zeros((BM, BN))
        for k in range(sa.shape[1]):
            inner = rd.span(k * 128, 128)
            scale = sb[j * BN // 128, k] if 128 % BN == 0 else sb[(j * BN + rd.arange(BN)) // 128, k]
            acc += (a[rows, inner] @ b[columns, inner].T) * (sa[rows, k][:, None] * scale)
        c[rows, columns] = acc


@rd.kernel
def w4a16(
    x: rd.Array, w: rd.Array, scales: rd.Array, zeros: rd.Array, out: rd.Array, *, BM: int = 256, BN: int = 128
) -> None:
    """A product with 4-bit weights, in groups of 128 along K.

    w is [N, K / 2]: byte j of a group holds k = j and k = j + 64. scales and zeros are [K / 128, N].
    """
    for i, j in rd.parallel(rd.cdiv(x.shape[0], BM), rd.cdiv(w.shape[0], BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        acc = rd.zeros((BM, BN))
        for g in range(scales.shape[0]):
            packed, s, z = w[columns, rd.span(g * 64, 64)].T, scales[g, columns], zeros[g, columns]
            for half, nibble in ((0, packed & 15), (64, packed >> 4)):
                acc += x[rows, rd.span(g * 128 + half, 64)] @ ((nibble.astype(x.dtype) - z) * s)
        out[rows, columns] = acc


@rd.kernel
def moe_gather(
    x: rd.Array,
    w: rd.Array,
    tokens: rd.Array,
    experts: rd.Array,
    y: rd.Array,
    *,
    BM: int = 128,
    BN: int = 256,
    BK: int = 64,
) -> None:
    """Multiplies each token by its expert's weights, which are [experts, N, K].

    `tokens` is sorted by expert, and padded to BM with an index outside x.
    """
    for i, j in rd.parallel(experts.shape[0], rd.cdiv(w.shape[1], BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        t, acc = tokens[rows], rd.zeros((BM, BN))
        for k in range(0, w.shape[2], BK):
            acc += x[t[:, None], k + rd.arange(BK)] @ w[experts[i], columns, rd.span(k, BK)].T
        y[rows, columns] = acc


@rd.kernel
def conv(x: rd.Array, w: rd.Array, out: rd.Array, *, BM: int = 128, BN: int = 256, BK: int = 64) -> None:
    """A 3 x 3 convolution with a padding of 1. x is [N, H, W, C], w is [F, 3, 3, C], and out is [pixels, F]."""
    N, H, W, C = x.shape
    for i, j in rd.parallel(rd.cdiv(N * H * W, BM), rd.cdiv(w.shape[0], BN)):
        m, columns, acc = i * BM + rd.arange(BM)[:, None], rd.span(j * BN, BN), rd.zeros((BM, BN))
        for r in range(3):
            for s in range(3):
                for c in range(0, C, BK):
                    patch = x[m // (H * W), m // W % H + r - 1, m % W + s - 1, c + rd.arange(BK)]
                    acc += patch @ w[columns, r, s, rd.span(c, BK)].T
        out[rd.span(i * BM, BM), columns] = acc
