"""Cheaper code for the steps of a loop in which a mask on indices hides nothing, or everything."""
