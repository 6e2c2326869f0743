"""Extensions with a C interface. They include no header of torch's, and so build in about a second."""

import ctypes

import torch

from jit_kernel import cpp_extension
from jit_kernel.compiler import toolchain

from ..core.support import script

RUN = """
#include <exception>
extern "C" const char* run(float* out) {
  try {
    go(out);
  } catch (const std::exception& error) {
    return strdup(error.what());
  }
  return cudaDeviceSynchronize() ? "CUDA failed" : nullptr;
}
"""


def written(folder, texts):
    files = [folder / f"file{index}.cu" for index in range(len(texts))]
    for file, text in zip(files, [texts[0] + RUN, *texts[1:]], strict=True):
        file.write_text(text)
    return files


def load(files, **options):
    options = {"extra_cuda_cflags": ["--extended-lambda"], **options}
    library = ctypes.CDLL(cpp_extension.load("small", files, is_python_module=False, **options))
    library.run.restype = ctypes.c_char_p

    def run(device="cpu"):
        out = torch.zeros(8, device=device)
        if error := library.run(ctypes.c_void_p(out.data_ptr())):
            raise RuntimeError(error.decode())
        return out.tolist()

    return run


def other_toolkit(folder, nvcc):
    """A CUDA_HOME whose nvcc claims another major version than NVRTC's, and lists its commands in `folder / "ran"`."""
    major = 12 if toolchain.find_cuda("90", "NVRTC").version[0] > 12 else 13
    text = f"""[ "$1" = --version ] && exec echo "release {major}.9, V{major}.9.0"
        echo "$@" >> {folder / "ran"}; exec {nvcc.path} "$@" """
    return str(script(folder / "toolkit/bin/nvcc", text).parents[1])


def padded(values):
    return [*values, *[0] * (8 - len(values))]
