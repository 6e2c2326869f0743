"""Turns each run of small ops between a step's products into one kernel, so that a new family needs no rules.

`lower` spells an op as statements over views, `split` deals those out to blocks, `source` writes their CUDA, and
`runs` finds the runs and builds their kernels.
"""
