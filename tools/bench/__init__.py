"""The benchmark: `python -m tools.bench`. docs/benchmarks.md describes the method."""
