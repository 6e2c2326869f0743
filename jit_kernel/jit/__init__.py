"""Compiling, caching and loading: `load_jit`, `Kernel`, probes and the autotuner."""
