"""The passes that only NVIDIA's GPUs need."""
