"""Shows that a cache prewarmed with the GPU hidden serves every op: moved, read-only, with nothing to compile with."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from jit_kernel.ops.op import OPS
from jit_kernel.runtime import gpu

# Permission bits do not bind root, so the folder is mounted read-only for the server alone.
_READ_ONLY = 'mount --bind -o ro "$0" "$0" && ! touch "$0/written" 2>/dev/null && PATH= exec "$@"'


def main() -> int:
    arch = gpu.device_arch()
    with tempfile.TemporaryDirectory() as folder:
        built, image = Path(folder, "built"), Path(folder, "image")
        hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "JIT_KERNEL_CACHE_DIR": str(built)}
        prewarm = [sys.executable, "-m", "jit_kernel", "prewarm", "--arch", arch]
        print(subprocess.check_output(prewarm, env=hidden, text=True).splitlines()[-1], flush=True)
        built.rename(image)
        server = [sys.executable, "-m", "tests.suite.first_calls", "capture", "cuda", *OPS]
        settings = {
            "JIT_KERNEL_CACHE_DIR": str(image),
            "JIT_KERNEL_READONLY_CACHE_DIRS": "",
            "JIT_KERNEL_NO_COMPILE": "1",
        }
        isolated = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c", _READ_ONLY, image]
        return subprocess.call([*isolated, *server], env={**os.environ, **settings, "HOME": str(image)})


if __name__ == "__main__":
    sys.exit(main())
