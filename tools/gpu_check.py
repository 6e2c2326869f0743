"""Runs the tests that need a GPU, and fails if there is none. Further arguments go to pytest."""

import argparse
import os
import subprocess
import sys
import tempfile

import jit_kernel as jk
from jit_kernel.cache.store import PREBUILT
from jit_kernel.loader import host_runtime
from jit_kernel.loader.jobs import default_jobs
from jit_kernel.torch_bridge import gpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--as-card", choices=["75", "80", "89"], help="run that card's code paths on this GPU")
    options, for_pytest = parser.parse_known_args()
    if not gpu.available():
        print("no NVIDIA GPU is visible, so every GPU test would be skipped", file=sys.stderr)
        return 1
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JIT_KERNEL_CACHE_DIR"] = cache
        host_runtime.prebuild(PREBUILT.root)
        if options.as_card:
            for_pytest += ["-p", "tools.as_card", f"--as-card={options.as_card}"]
        else:
            print(f"built {len(jk.prewarm())} variants", flush=True)
        os.environ["JIT_KERNEL_READONLY_CACHE_DIRS"] = cache
        workers = str(min(default_jobs(), 12))
        return subprocess.call([sys.executable, "-m", "pytest", "-m", "gpu", "-n", workers, *for_pytest])


if __name__ == "__main__":
    sys.exit(main())
