"""The passes that every target shares. Each target's `target.py` lists those that it runs, in order."""
