"""Acts out two deployments on a GPU machine, without Docker. Run it where the package has its prebuilt runtime.

First every op is called with an empty cache and an empty PATH. Then a run is recorded, prewarmed with the GPU
hidden, and served from the moved, read-only cache with nothing to compile with.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import jit_kernel as jk
from jit_kernel.torch_bridge import gpu
from tests.suite import first_calls
from tests.suite.harness import NAMES

# Permission bits do not bind root, so the folder is mounted read-only for the server alone.
_READ_ONLY = 'mount --bind -o ro "$0" "$0" && ! touch "$0/written" 2>/dev/null && PATH= exec "$@"'
_FILL = """
__global__ void fill_kernel(float* x) { x[threadIdx.x] = 7; }
void fill(tvm::ffi::TensorView x) {
  const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  fill_kernel<<<1, x.size(0), 0, stream>>>(static_cast<float*>(x.data_ptr()));
}"""


def serve(*, with_module: bool) -> None:
    first_calls.main("capture", "cuda", *NAMES)
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "own_kernel" / "softcap.py"), run_name="__main__")
    if with_module:
        jk.load_jit("fill", cuda_sources=[_FILL], cuda_wrappers=[("fill", "fill")]).fill(
            x := torch.zeros(8, device="cuda")
        )
        assert x.tolist() == [7] * 8


def _step(title: str, command: list[str | Path], **settings: object) -> None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JIT_KERNEL_", "CXX"))}
    printed = subprocess.check_output(command, env=environment | {k: str(v) for k, v in settings.items()}, text=True)
    if "torch fallback" in printed:
        sys.exit(f"{title}: the string kernel did not run")
    print(f"{title}: {printed.count(' ok')} ops ok; {printed.splitlines()[-1]}", flush=True)


def main() -> int:
    def server(with_module: bool) -> list[str | Path]:
        return [sys.executable, "-c", f"from tools.deploy_check import serve; serve(with_module={with_module})"]

    prewarm: list[str | Path] = [sys.executable, "-m", "jit_kernel", "prewarm", "--arch", gpu.device_arch()]
    with tempfile.TemporaryDirectory() as folder:
        first, built, image, record = (Path(folder, name) for name in ("first", "built", "image", "kernels.jsonl"))
        _step("empty cache and PATH", server(False), JIT_KERNEL_CACHE_DIR=first, PATH="")
        _step("prewarm with an empty PATH", [*prewarm, "activation"], JIT_KERNEL_CACHE_DIR=first, PATH="")
        _step("record", server(True), JIT_KERNEL_CACHE_DIR=first, JIT_KERNEL_RECORD=record)
        _step(
            "replay with the GPU hidden",
            [*prewarm, "--from", record],
            JIT_KERNEL_CACHE_DIR=built,
            CUDA_VISIBLE_DEVICES="",
        )
        built.rename(image)
        isolated = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c", _READ_ONLY, image]
        _step("serve", [*isolated, *server(True)], JIT_KERNEL_CACHE_DIR=image, JIT_KERNEL_NO_COMPILE=1, HOME=image)
    return 0


if __name__ == "__main__":
    sys.exit(main())
