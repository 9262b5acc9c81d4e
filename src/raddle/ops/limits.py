"""The sizes that the ops take. Code that fits its arrays to an op reads them here."""

MATMUL_AXES = 5  # at most, of an operand: the matrix's two, and three of batches
ATTENTION_HEAD_SIZES = range(8, 257, 8)
DELTA_HEAD_SIZES = range(16, 257)
