from setuptools import setup

from jit_kernel.cpp_extension import BuildExtension, CUDAExtension  # was: from torch.utils.cpp_extension import ...

setup(
    ext_modules=[CUDAExtension("scale_rows._C", ["csrc/scale.cu"], extra_compile_args={"nvcc": ["-O3"]})],
    cmdclass={"build_ext": BuildExtension},
)
