"""Living inside torch: the native call path, custom ops and the GPU."""
