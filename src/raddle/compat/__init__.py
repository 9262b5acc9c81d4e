"""Other projects' functions, with their signatures, on Raddle's ops. docs/compat.md says how they differ."""
