"""C for machines whose matrix unit works in the scratchpad."""
