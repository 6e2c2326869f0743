"""Runs PTX with NumPy. Each register is an array over a batch of blocks, so one step serves thousands of threads."""
