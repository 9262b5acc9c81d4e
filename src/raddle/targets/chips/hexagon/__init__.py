"""Hexagon's own instructions.

host.h                  what a host supplies: a pool of threads, and queues for the matrix unit and for copies
workers.h, hmx.h        what a kernel's C calls: the tiles' layout, counters and barriers; and products
matrix_thread.h         how one thread runs all the commanding roles
dma.h, dma.c            a queue of copies on the user DMA, for a host that has none
hmx_model.h             stands in for HMX on any other processor
rewriting.py, qemu/     run the code under a QEMU that lacks some of its instructions
port.py                 builds and runs a program in that way
"""
