"""The sizes that the ops take. Code that fits its arrays to an op reads them here."""

MATMUL_AXES = 5  # at most, of an operand: the matrix's two, and three of batches
ATTENTION_HEAD_SIZES = range(8, 577, 8)  # that are read as they lie. It takes those between too, by way of copies
ATTENTION_TRAINED_SIZE = 512  # at most, of a head whose gradients are taken
DELTA_HEAD_SIZES = range(16, 257)
CONVOLUTION_WIDTHS = range(2, 9)
DROPOUT_SEEDS = 1 << 62  # from which a call draws one
