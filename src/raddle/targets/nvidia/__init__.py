"""NVIDIA's Hopper GPUs."""
