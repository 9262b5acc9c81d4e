"""Scheduled programs as CUDA C++ with inline PTX. Nothing else in Raddle knows PTX."""
