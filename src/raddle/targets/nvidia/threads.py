"""How the threads of a block are grouped."""

from raddle.targets.nvidia.wgmma import WGMMA

WARP_LANES = 32  # the threads of a warp
WARP_GROUP = WGMMA.warps  # warps that issue a product, and change their register count, together
MOST_WARPS = 32  # in a block
