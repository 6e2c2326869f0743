"""Runs compute-sanitizer's memcheck and racecheck over every entry point of every kernel."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from jit_kernel.build.spec import INCLUDE_DIR
from jit_kernel.kernel import KERNELS
from jit_kernel.ops.dispatch import OPS
from tests.ops.harness import Call

_SEEDS = 24


def launch_all(kernel: str) -> None:
    for name in (name for name, op in OPS.items() if op.kernel.name == kernel):
        for seed in range(_SEEDS):
            Call(name, seed, "cuda", "odd").run()
            # A dense tensor fills its allocation exactly, so any access past it is caught.
            call = Call(name, seed, "cuda").run()
            if seed % 3 == 0 and kernel != "upload":  # enough tokens for the bandwidth forms
                call.function(**call.repeated(2**20 // call.size() + 1))
    torch.cuda.synchronize()


def _sanitize(sanitizer: str, tool: str, kernel: str) -> bool:
    source = (INCLUDE_DIR / "jit_kernel" / "ops" / kernel / "kernel.cuh").read_text()
    entries = re.findall(r"JK_KERNEL(?:\(|_IN_REGISTERS\([^,]+,)\s*(\w+)", source)
    only_ours = [word for entry in entries for word in ("--kernel-name", f"kne={entry}")]
    command = [sanitizer, "--tool", tool, "--error-exitcode=9", *only_ours, sys.executable, "-m", __spec__.name, kernel]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    summary = result.stdout[:4000] if result.returncode else result.stdout.splitlines()[-1].strip("= ")
    print(f"{tool} {kernel}: {summary}", flush=True)
    return result.returncode == 0


def main() -> int:
    if not (sanitizer := shutil.which("compute-sanitizer")):
        print("compute-sanitizer is not on PATH; it comes with the CUDA toolkit", file=sys.stderr)
        return 1
    jobs = [(sanitizer, tool, kernel) for kernel in KERNELS for tool in ("memcheck", "racecheck")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(lambda job: _sanitize(*job), jobs))) else 1


if __name__ == "__main__":
    sys.exit(launch_all(sys.argv[1]) if sys.argv[1:] else main())
