"""Turns a CUDA file as it is into device code that NVRTC takes. It knows nothing of compilers, caches or torch's API.

The file is preprocessed as nvcc would, split into declarations, and reduced to what the kernel can use.
Whatever cannot be shown to keep nvcc's meaning raises `NeedsNvcc`.
"""
