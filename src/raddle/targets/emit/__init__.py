"""What the emitters of all targets share."""
