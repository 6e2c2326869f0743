"""Generates awkward but legitimate C++, and compares our device code with that of nvcc."""
