"""Runs a module's `main` in a process that imports neither torch nor the package's `__init__`, and so starts fast.

This file is also that process's script, so it imports nothing of ours.
"""

import importlib
import json
import os
import sys
import types

# tvm-ffi imports these if it can. NumPy alone would be a quarter of the process's start, and starts a thread a core.
_HIDDEN = ("torch", "numpy", "ml_dtypes")


def bare_command(python: str, module: str) -> list[str]:
    """Returns the command. Its further words become the arguments of `main`."""
    path = [os.path.abspath(each) for each in sys.path]
    return [python, "-I", "-S", os.path.abspath(__file__), json.dumps(path), module]


def _run() -> int:
    sys.path[:] = json.loads(sys.argv[1])
    sys.modules["jit_kernel"] = package = types.ModuleType("jit_kernel")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    sys.modules.update(dict.fromkeys(_HIDDEN))  # type: ignore[arg-type]
    module = importlib.import_module(sys.argv[2])
    for name in _HIDDEN:
        del sys.modules[name]
    return module.main(sys.argv[3:])


if __name__ == "__main__":
    sys.exit(_run())
