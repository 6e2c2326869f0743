"""Tells the user's headers from those of torch, CUDA and the libraries."""

import functools
import os
import re
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

# These build under NVRTC as they are, so its own preprocessor reads them. They may come from the user's folders.
LIBRARY = re.compile(r"(cutlass|cute|cub|thrust|nv|cuda/std|cuda/experimental)/.+|cuda/\w+")


@functools.cache
def _torch_package() -> Path | None:
    """Finds it without importing torch, which the wheel's build lacks."""
    spec = getattr(sys.modules.get("torch"), "__spec__", None) or find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def _torch_prefixes() -> list[Path]:
    """A wheel has torch's headers and libraries in the package. conda has them in the environment's own folders."""
    package = _torch_package()
    if not package or (package / "include/ATen").is_dir():
        return [package] if package else []
    return [package, *(prefix for prefix in package.parents[3:4] if (prefix / "include/ATen").is_dir())]


@functools.cache
def torch_folders() -> tuple[str, ...]:
    if not _torch_package():
        return ()
    root = os.path.realpath(_torch_prefixes()[-1] / "include")
    return root, os.path.join(root, "torch/csrc/api/include")


def torch_library(name: str) -> Path | None:
    return next(filter(Path.exists, (prefix / "lib" / f"lib{name}.so" for prefix in _torch_prefixes())), None)


def python_folder() -> str:
    return sysconfig.get_path("include", scheme="posix_prefix")


@functools.cache
def torch_version() -> str:
    """Returns the text of torch's version.py, which also names its CUDA version."""
    path = find("version.py", tuple(map(str, _torch_prefixes()[:1])))
    return Path(path).read_text(encoding="utf-8") if path else ""


def torch_cuda_version() -> str:
    """Returns "" for a CPU build. The process that builds a lazy instance does not import torch."""
    if torch := sys.modules.get("torch"):
        return torch.version.cuda or ""
    return "".join(re.findall(r"(?m)^cuda\b.*'([\d.]+)'", torch_version()))


def find(name: str, folders: tuple[str, ...]) -> str | None:
    return next((path for folder in folders if os.path.isfile(path := os.path.join(folder, name))), None)


def torch_version_header() -> str | None:
    return find("torch/headeronly/version.h", torch_folders())


def is_known(folder: str) -> bool:
    """Whether an include path that the user gives is torch's, Python's or CUDA's, which we find by ourselves."""
    return any(find(mark, (folder,)) for mark in ("cuda_runtime.h", "ATen/ATen.h", "torch/all.h", "pyconfig.h"))
