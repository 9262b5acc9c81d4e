"""Binaries and launches. Nothing else in Raddle knows the driver."""
