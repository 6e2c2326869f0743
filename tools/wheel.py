"""Builds a manylinux_2_28 wheel into dist/: `python tools/wheel.py`. It needs micromamba, and Linux on x86-64.

The host runtime is compiled against conda-forge's sysroot of that glibc, and auditwheel checks and tags the result.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compiler, tools, plain = folder / "compiler", folder / "tools", folder / "plain"
        packages = ["gxx_linux-64=12", "sysroot_linux-64=2.28"]
        subprocess.run(["micromamba", "create", "-qy", "-p", compiler, "-c", "conda-forge", *packages], check=True)
        for specs in compiler.glob("lib/gcc/*/*/specs"):  # which would have the library look in this folder
            specs.write_text(re.sub(r"-rpath [^\s}]+", "", specs.read_text()))
        subprocess.run([sys.executable, "-m", "venv", tools], check=True)
        environment = {
            **os.environ,
            "CXX": str(compiler / "bin" / "x86_64-conda-linux-gnu-g++"),
            "PATH": f"{tools / 'bin'}:{os.environ['PATH']}",
        }

        def run(*words: str | Path) -> None:
            subprocess.run([tools / "bin" / "python", "-m", *words], env=environment, check=True)

        run("pip", "install", "-q", "build", "auditwheel", "patchelf")
        run("build", "--outdir", plain, ROOT)
        run(
            "auditwheel",
            "repair",
            "--plat",
            "manylinux_2_28_x86_64",
            "--only-plat",
            "-w",
            ROOT / "dist",
            *plain.glob("*.whl"),
        )


if __name__ == "__main__":
    main()
