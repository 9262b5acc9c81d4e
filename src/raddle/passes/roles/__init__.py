"""Passes that give ops to roles, and give each role its own program."""
