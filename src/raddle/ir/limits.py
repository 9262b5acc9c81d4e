"""How large a kernel may be. docs/language.md lists these."""

MAX_OPS = 20_000  # that a trace makes
MAX_UNROLLED = 100_000  # steps of all the loops that unroll, which need not make any op
MAX_DEPTH = 32  # of run-time loops and branches, one inside another
MAX_AXES = 4  # of a tile
MAX_EXTENT = 1 << 16  # of a tile, along one axis
MAX_ELEMENTS = 1 << 22  # of a tile
MAX_PER_THREAD = 2048  # elements of a tile, on Hopper, where the code for each is unrolled
MAX_ITEMS = (1 << 30) - 1  # work items of one launch
MAX_PARAMETER_BYTES = 32_764  # of a kernel's parameters; it is CUDA's limit, since 12.1
