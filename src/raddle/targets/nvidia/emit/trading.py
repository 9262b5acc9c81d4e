"""Lanes trade the words of an accumulator before they store it, so that each instruction covers longer stretches.

As it lies, one instruction reaches 8 rows, and only 16 bytes of each. Memory is written in sectors of 32. A *trade*
exchanges some bits of the lanes' numbers with those of the words' numbers, as a transpose would:

    lane 0   a0 a1 a2 a3            a0 b0 c0 d0
    lane 1   b0 b1 b2 b3     =>     a1 b1 c1 d1     ..
"""

from raddle.targets.nvidia.emit.writer import Writer

_TRADE = """template <int LANE_STRIDE, typename T, int N> INLINE void trade_words(Vector<T, N>& v, u32 lane) {
  static_assert(N == 4 || N == 8);
  EACH(level, N == 4 ? 2 : 3) EACH(i, N) if (!(i >> level & 1)) {
    T &low = v.at[i], &high = v.at[i | 1 << level];
    const bool is_upper = lane / LANE_STRIDE >> level & 1;
    const T got = __shfl_xor_sync(~0u, select(is_upper, low, high), LANE_STRIDE << level);
    low = select(is_upper, got, low);
    high = select(is_upper, high, got);
  }
}"""


def trading(w: Writer, word_type: str, count: int, word: str, lane_stride: int = 1) -> str:
    """Returns statements that make a vector `v` of `count` words, each `word` for its `i`, and then trade those.

    The lanes that trade are `lane_stride` apart. The n-th of them ends with the n-th word of every one.
    """
    w.helpers["trade_words"] = _TRADE
    return f"Vector<{word_type}, {count}> v; EACH(i, {count}) v.at[i] = {word}; trade_words<{lane_stride}>(v, lane);"
