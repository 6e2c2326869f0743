"""What an author's setup.py imports. torch's own builder runs, and takes our stand-in for the toolkit."""

from typing import Any

import setuptools
import torch
from torch.utils import cpp_extension as torchs

from .. import settings
from .toolkit import stand_in_toolkit


def CUDAExtension(name: str, sources: list[str], *args: Any, **kwargs: Any) -> setuptools.Extension:
    """Describes an extension as torch's function of this name does, but needs no toolkit.

    Example:
        >>> CUDAExtension("conv._C", ["api.cpp", "forward.cu"], extra_compile_args={"nvcc": ["-O3"]})
    """
    if kwargs.get("dlink") or kwargs.get("dlink_libraries"):  # all of its files then go to nvcc
        return torchs.CUDAExtension(name, sources, *args, **kwargs)
    extension = torchs.CppExtension(name, sources, *args, **kwargs)
    extension.libraries += ["cudart", *(("c10_cuda", "torch_cuda") if torch.version.cuda else ())]
    if not torch.version.cuda:
        extension.define_macros.append(("C10_CUDA_NO_CMAKE_CONFIGURE_FILE", None))
    return extension


class BuildExtension(torchs.BuildExtension):
    """The `build_ext` command for extensions whose kernels are built at their first launch. It takes torch's options.

    Example:
        >>> setup(ext_modules=[...], cmdclass={"build_ext": BuildExtension.with_options(use_ninja=True)})
    """

    def build_extensions(self) -> None:
        if torch.version.hip:
            raise ValueError("HIP is not supported; use torch.utils.cpp_extension for it")
        is_in_development = bool(self.inplace or getattr(self, "editable_mode", False))
        with stand_in_toolkit(uses_cache=is_in_development) as toolkit, settings.overridden(**toolkit.variables()):
            for extension in self.extensions:
                extension.include_dirs.append(str(toolkit.home / "include"))
                extension.library_dirs.insert(0, str(toolkit.home / "lib64"))
            real, torchs.CUDA_HOME = torchs.CUDA_HOME, str(toolkit.home)
            try:
                super().build_extensions()
            finally:
                torchs.CUDA_HOME = real
            print(toolkit.summary())
