"""Virgo's own instructions.

warps.h, gemmini.h      what a kernel's C calls: lanes, barriers and counters; and the matrix unit's commands
start.c, link.ld        the rest of a whole program
emulator/               runs such a program, instruction by instruction
port.py                 builds and runs one
"""
