"""Which kernels attention and the delta rule launch, and with what tiles, once their arguments are checked.

Each op has a file for what its two passes share, one for the forward pass, and one for the gradients. Tiles that do not
come from the target were found by tuning on an H100.
"""
