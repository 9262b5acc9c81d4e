"""Runs the CUDA that Raddle generates, and the runtime that launches it, with no GPU.

driver, cupy    stand in for the CUDA driver and for CuPy; `driver.installed()` puts them in place
ptx             turns each `asm` of a kernel into C++
build           compiles that with the host's compiler, against cuda.h
machine.cpp     carries out the instructions, and runs the threads
"""
