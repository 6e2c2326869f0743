"""Finds out what a module or a function computes."""
