"""The launches that prepare attention's dropout. kernels/attention/dropout.py explains the words."""

from raddle.api.arguments import View
from raddle.ir.types import INT32_MAX, INT32_MIN, cdiv, int32
from raddle.kernels.attention.dropout import WORDS_AT_ONCE, Dropout, draw
from raddle.ops.launching.attention import AttentionCall


def drawn(call: AttentionCall, rate: float, seed: View) -> Dropout[View]:
    """Adds the launches that draw the words, and returns what has the kernels drop this share of the weights."""
    return Dropout(
        query_words=_words(call, seed, call.batch.offsets, call.queries, for_keys=False),
        key_words=_words(call, seed, call.batch.key_offsets, call.keys, for_keys=True),
        threshold=min(INT32_MIN + round(rate * 2**32), INT32_MAX),
        gain=1 / (1 - rate) if rate < 1 else 0.0,
    )


def _words(call: AttentionCall, seed: View, offsets: View | None, tokens: int, for_keys: bool) -> View:
    """Adds the words for so many tokens, of each sequence or of all if they are packed, and the launch that draws."""
    if offsets is None:
        batch, tiles = call.sequences, cdiv(tokens, WORDS_AT_ONCE)
    else:
        batch, tiles = 1, tokens // WORDS_AT_ONCE + offsets.shape[0]
    words = call.recipe.empty((batch, call.q.shape[-2], tiles * WORDS_AT_ONCE), int32)
    call.recipe.launch(draw, seed, words, offsets, tokens, for_keys=for_keys, main=False)
    return words
