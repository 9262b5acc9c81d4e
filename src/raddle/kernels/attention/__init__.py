"""Attention.

`forward.py` has the loop. `item.py` says which queries and keys a work item has, and `scores.py` what becomes of
their products. `survey.py` finds the tiles that a mask leaves, and `cache.py` has the other kernels of decoding.
`backward.py` has the gradients.
"""

from raddle.kernels.attention.forward import attention

__all__ = ["attention"]
