"""Where a kernel's time goes: by the machine's model, or by clock stamps on the GPU."""
