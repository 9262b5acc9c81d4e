"""Scheduled programs as CUDA C++ with inline PTX. Nothing else in Raddle knows PTX.

`cuda` writes the kernel as a whole, and `roles` each role's loops and branches. `ops` says which function writes each
other kind of op. The text starts with `prelude.cuh`, which defines the functions and macros that it calls.

In a role's code, `warp` counts from the role's first warp, and `lane` is the thread within its warp.
"""
