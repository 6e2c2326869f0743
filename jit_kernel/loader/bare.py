"""Runs a module's `main` in a process that imports neither torch nor the package's `__init__`, and so starts fast.

This file is also that process's script, so it imports nothing of ours.
"""

import importlib
import json
import os
import sys
import types


def bare_command(python: str, module: str) -> list[str]:
    """Returns the command. Its further words become the arguments of `main`."""
    path = [os.path.abspath(each) for each in sys.path]
    return [python, "-I", "-S", os.path.abspath(__file__), json.dumps(path), module]


def _run() -> int:
    sys.path[:] = json.loads(sys.argv[1])
    sys.modules["jit_kernel"] = package = types.ModuleType("jit_kernel")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    sys.modules["torch"] = None  # type: ignore[assignment]  # or tvm-ffi would import it
    module = importlib.import_module(sys.argv[2])
    del sys.modules["torch"]
    return module.main(sys.argv[3:])


if __name__ == "__main__":
    sys.exit(_run())
