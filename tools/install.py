"""Installs the checkout into the running virtual environment, with a torch that suits the machine."""

import ctypes
import importlib.util
import json
import subprocess
import sys

CPU_TORCH = "torch==2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
PIP = [sys.executable, "-m", "pip", "install", "-q"]


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def default_index_has_cpu_torch() -> bool:
    """True off Linux, and where pip is set up with a mirror or a wheel folder that has the CPU build."""
    if sys.platform != "linux":
        return True
    # Asking for the local version finds nothing, and so downloads nothing, on an index without it.
    query = [*PIP, "--dry-run", "--no-deps", "--report", "-", f"{CPU_TORCH}+cpu"]
    answer = subprocess.run(query, capture_output=True, text=True)
    return answer.returncode == 0 and bool(json.loads(answer.stdout)["install"])


def main() -> int:
    if has_driver():
        return subprocess.call([*PIP, "-e", "."])
    if not importlib.util.find_spec("torch"):
        print("No NVIDIA driver: installing the CPU build of torch, and NVRTC beside it.", flush=True)
        index = [] if default_index_has_cpu_torch() else ["--extra-index-url", CPU_INDEX]
        if status := subprocess.call([*PIP, *index, CPU_TORCH + "+cpu" * (sys.platform == "linux")]):
            return status
    return subprocess.call([*PIP, "-e", ".[nvrtc]"])


if __name__ == "__main__":
    sys.exit(main())
