"""What users call: kernels, their arguments and their plans."""
