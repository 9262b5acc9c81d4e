"""Runs the CUDA that Raddle generates, and the runtime that launches it, with no GPU."""
