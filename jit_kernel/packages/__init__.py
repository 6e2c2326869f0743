"""Builds and serves installed packages, whose libraries hold host code and device sources but no machine code."""
