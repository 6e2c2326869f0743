"""Runs compute-sanitizer's memcheck and racecheck over all kernels or those named, on random cases of their ops."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import jit_kernel as jk
from jit_kernel.kernels.template import KERNELS
from jit_kernel.ops.machinery.op import OPS
from tests.ops import (
    test_decode_attention,
    test_delta_rule,
    test_experts,
    test_glue,
    test_matvec,
    test_model_rope,
    test_sample,
)
from tests.suite.harness import Call

_SEEDS = 24
_WITH_NO_PUBLIC_OP = {
    "matvec": test_matvec,
    "model_rope": test_model_rope,
    "decode_attention": test_decode_attention,
    "delta_rule": test_delta_rule,
    "experts": test_experts,
    "glue": test_glue,
    "sample": test_sample,
}


def launch_all(kernel: str) -> None:
    names = [name for name, op in OPS.items() if op.kernel.name == kernel]
    for seed in range(_SEEDS) if kernel in _WITH_NO_PUBLIC_OP else ():
        for layout in ("odd", "dense")[kernel == "glue" :]:
            _WITH_NO_PUBLIC_OP[kernel].check_case(seed, "cuda", layout)
    for name in names:
        for seed in range(max(_SEEDS // len(names), _SEEDS // 2)):
            Call(name, seed, "cuda", "odd").run()
            # A dense tensor fills its allocation exactly, so any access past it is caught.
            call = Call(name, seed, "cuda").run()
            if kernel == "quantize":  # which has an entry point for full decode batches
                Call(name, seed, "cuda", tokens=100).run()
            if seed % 3 == 0 and kernel != "upload":  # enough tokens for the prefill entry points
                elements = 2**23 if kernel == "fused_qk_norm_rope" and seed % 2 else 2**20
                call.function(**call.repeated(elements // call.size() + 1))
    torch.cuda.synchronize()


def read_out_of_bounds() -> None:
    kernel = jk.Kernel("jk_planted", source='extern "C" __global__ void jk_planted(float* x) { x[0] = x[1024]; }')
    kernel[1, 1](torch.empty(1024, device="cuda"))
    torch.cuda.synchronize()


def _run(sanitizer: str, tool: str, work: str) -> tuple[int, str]:
    program = [sys.executable, "-c", f"from tools.sanitize import *; {work}"]
    command = [sanitizer, "--tool", tool, "--error-exitcode=9", "--kernel-name", "kns=jk_", *program]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.returncode, result.stdout


def _is_clean(sanitizer: str, tool: str, kernel: str) -> bool:
    status, output = _run(sanitizer, tool, f"launch_all({kernel!r})")
    print(f"{tool} {kernel}: {output[:4000] if status else output.splitlines()[-1].strip('= ')}", flush=True)
    return status == 0


def _sees_a_planted_fault(sanitizer: str) -> bool:
    seen = "Invalid __global__ read" in _run(sanitizer, "memcheck", "read_out_of_bounds()")[1]
    print(f"a planted out-of-bounds read was {'caught' if seen else 'MISSED'}", flush=True)
    return seen


def main() -> int:
    if not (sanitizer := shutil.which("compute-sanitizer")):
        print("compute-sanitizer is not on PATH; it comes with the CUDA toolkit", file=sys.stderr)
        return 1
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = [pool.submit(_sees_a_planted_fault, sanitizer)]
        names = sys.argv[1:] or [*(name for name, _ in KERNELS), "glue"]
        jobs += [pool.submit(_is_clean, sanitizer, tool, name) for name in names for tool in ("memcheck", "racecheck")]
    return 0 if all(job.result() for job in jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
