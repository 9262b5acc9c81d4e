"""One small SSA form, from the traced loop to the scheduled roles. It knows nothing of the rest of Raddle."""
