"""From sources to a cubin or a shared library. Knows nothing of the cache."""
