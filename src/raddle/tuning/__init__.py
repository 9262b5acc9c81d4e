"""Searches a kernel's constants and schedules for the fastest."""
