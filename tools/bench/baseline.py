"""Another checkout of jit-kernel, imported beside this one, so that both are timed in one process."""

import functools
import importlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

NAME = "baseline"
PACKAGE = "jit_kernel_baseline"
_VARIABLE = "JIT_KERNEL_BENCH_BASELINE"  # which tells the worker processes


def install(checkout: Path, folder: Path) -> None:
    """Copy it under another name, with a namespace of its own for its custom ops."""
    shutil.copytree(checkout / "jit_kernel", folder / PACKAGE)
    shutil.copytree(checkout / "include", folder / PACKAGE / "include")
    for file in (folder / PACKAGE).rglob("custom_op.py"):
        file.write_text(file.read_text().replace('NAMESPACE = "jit_kernel"', f'NAMESPACE = "{PACKAGE}"'))
    os.environ[_VARIABLE] = str(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])


def is_installed() -> bool:
    return _VARIABLE in os.environ


@functools.cache
def package() -> Any:
    sys.path.append(os.environ[_VARIABLE])
    return importlib.import_module(PACKAGE)
