"""Kernels that Python launches: `Kernel`, `Module`, their axes and probes, and the autotuner."""
