"""Turns a CUDA file as it is into device code that NVRTC takes. It knows nothing of compilers, caches or torch's API.

The file is preprocessed as nvcc would, split into declarations, and cut down to those that the kernel reaches.
Whatever cannot be shown to keep nvcc's meaning raises `Doubt`.
"""
