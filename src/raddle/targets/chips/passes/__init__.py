"""The passes that only these chips need."""
