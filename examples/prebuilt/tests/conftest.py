from jit_kernel.testing import kernel_device  # noqa: F401
