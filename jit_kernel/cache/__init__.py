"""Checksummed entries on disk, shared by processes. Knows nothing of compilers. See docs/cache.md."""
