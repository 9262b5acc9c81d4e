"""Passes that reshape loops: `items` orders the work items, `flatten` joins nests, and `rotate` pipelines a loop."""
