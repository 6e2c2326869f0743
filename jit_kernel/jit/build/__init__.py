"""From sources to a shared library. Knows nothing of the cache."""
