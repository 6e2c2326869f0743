"""Takes a spec through the cache and the compilers, and loads the result."""
