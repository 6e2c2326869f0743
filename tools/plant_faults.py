"""Plants a fault in each kernel in turn, in a copy of the checkout, and shows that the emulated tests catch it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from jit_kernel.kernels.template import KERNELS
from jit_kernel.ops.machinery.op import OPS

ROOT = Path(__file__).parents[1]
TESTS = [
    "tests/suite/test_emulated.py",
    "tests/suite/test_every_op.py",
    *(
        f"tests/ops/test_{name}.py"
        for name in ("decode_attention", "delta_rule", "experts", "matvec", "model_rope", "sample")
    ),
]
# By kernel: some of its text or of a shared header's, and a wrong version of that.
FAULTS = [
    ("activation", "values[i] *= up[c][i]", "values[i] *= up[c][0]"),
    ("concat", "column < p.left_width", "column <= p.left_width"),
    ("fused_qk_norm_rope", "6.283185307179586f", "6.28f"),
    ("decode_attention", "length + 1 - place.window", "length - place.window"),
    ("experts", "if (earlier % kPairs) return false;", "if (earlier) return false;"),
    ("delta_rule", "fmaf(-decay, product(state, token.k), value)", "value - product(state, token.k)"),
    ("matvec", "is_second ? p_.layers[1] : layer_", "layer_"),
    ("sample", "score * p_.penalty", "score / p_.penalty"),
    ("mla", "p.inverse_rank, p.eps", "p.inverse_rank, 0.0f"),
    ("model_rope", "mixed ? P : run.rotary", "mixed ? P : 0"),
    ("qk_norm_rope", "p.inverse_width[thread.group.part]", "p.inverse_width[0]"),
    ("qk_norm_rope", "thread.group.part == 2", "thread.group.part == 3"),
    ("quantize", "(peak, lanes)", "(peak, lanes / 2)"),
    ("rmsnorm", "sum(total), p.inverse_width, p.eps", "sum(total), p.inverse_width, 0.0f"),
    ("rmsnorm", "p.inverse_width), 0) + p.eps", "p.inverse_width), 0)"),
    ("rotary", "rotation.cos.side[0][i], rotation.sin.side[0][i]", "rotation.cos.side[0][i], rotation.sin.side[1][i]"),
    ("upload", "word >> 8 * i", "word >> 4 * i"),
    # These show only on long batches.
    ("fused_qk_norm_rope", "fused_qk_norm_rope<2, true>", "fused_qk_norm_rope<1, true>"),
    ("mla", "mla<MlaParams::kPrefillHeads, true>", "mla<1, true>"),
    ("rotary", "rotary<kPrefillHeads, true, false>", "rotary<1, true, false>"),
    # A read out of bounds whose value is never used, and a missing barrier.
    ("concat", "load_if<kBytes>(exists[u]", "load_if<kBytes>(true"),
    ("rmsnorm", "__syncthreads();\n    return reduce_shared", "return reduce_shared"),
]


def main() -> int:
    if unplanted := {name for name, _ in KERNELS} - {kernel for kernel, _, _ in FAULTS}:
        sys.exit(f"add a fault for {unplanted}")
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for part in ("jit_kernel", "include", "tests"):
            shutil.copytree(ROOT / part, Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for kernel, right, wrong in FAULTS:
            root = Path(folder, "include", "jit_kernel")
            files = [*sorted(root.glob(f"ops/{kernel}/*.cuh")), *sorted(root.glob("device/*.cuh"))]
            if not (file := next((each for each in files if right in each.read_text()), None)):
                sys.exit(f"{kernel} no longer has {right!r}")
            text = file.read_text()
            file.write_text(text.replace(right, wrong))
            names = " or ".join([kernel, *(name for name, op in OPS.items() if op.kernel.name == kernel)])
            command = [sys.executable, "-m", "pytest", "-xq", "-rf", "--tb=no", *TESTS, "-k", f"emulated and ({names})"]
            result = subprocess.run(
                command, cwd=folder, env={**os.environ, "COLUMNS": "200"}, capture_output=True, text=True
            )
            failed = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
            print(f"{kernel}, {wrong!r}: {failed[0] if failed else 'MISSED'}", flush=True)
            missed += not failed
            file.write_text(text)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
