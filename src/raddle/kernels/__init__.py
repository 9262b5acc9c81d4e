"""The shipped kernels: nothing but tile code, in the public language."""
