"""Virgo and Hexagon, whose matrix units work in the scratchpad. docs/chips.md describes them."""
