"""Launching users' kernels: checks in Python, which word what is wrong. Repeated launches stay in native code."""
