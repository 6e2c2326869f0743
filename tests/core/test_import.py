"""What importing does not do, and which layer may import which."""

import ast
import re
from pathlib import Path

import pytest

import jit_kernel as jk
from jit_kernel.specs.spec import INCLUDE_DIR

from .support import python

PACKAGE = Path(jk.__file__).parent
# A module may import from its own package and from the rows below it.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["__init__", "testing"],
    ["sglang"],
    ["prewarming"],
    ["patcher"],
    ["generate"],
    ["patching"],
    ["models", "reference"],
    ["ops"],
    ["kernels"],
    ["loader"],
    ["compiler", "cuda_source"],
    ["cache"],
    ["specs"],
    ["torch_bridge"],
    ["ffi"],
    ["arch", "settings"],
    ["errors", "once"],
]
ROW = {name: index for index, row in enumerate(LAYERS) for name in row}


def imported_layers(file):
    parts = file.relative_to(PACKAGE).parts
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == len(parts):
            names = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
            yield from (name if name in ROW else "__init__" for name in names)
        elif isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            for name in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                assert name.split(".")[0] not in ("jit_kernel", "tools", "tests", "examples"), file
                assert not name.startswith("transformers") or parts[0] == "generate", file


def test_python_imports_run_one_way():
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for imported in imported_layers(file):
            assert ROW[imported] >= ROW[layer], f"{file} imports {imported}"
        assert layer == "settings" or "os.environ" not in file.read_text(), file


def test_host_and_device_headers_stay_apart():
    allowed = {
        "device": ("jit_kernel/device/",),
        "host": ("jit_kernel/host/", "tvm/ffi/extra/c_env_api.h", "dlpack/", "dlfcn.h"),
    }
    of_both_sides = ("jit_kernel/types.h", "jit_kernel/heads.h", "jit_kernel/float8_scales.h")
    for side, prefixes in allowed.items():
        for file in (INCLUDE_DIR / "jit_kernel" / side).iterdir():
            for line in file.read_text().splitlines():
                if line.startswith("#include") and file.name not in ("prelude.cuh", "half_types.cuh"):
                    assert line[len("#include <") :].startswith((*prefixes, *of_both_sides))


def test_private_torch_names_are_used_in_one_file():
    users = [file.name for file in PACKAGE.rglob("*.py") if re.search(r"\btorch(\.\w+)*\._(?!_)", file.read_text())]
    assert users == ["torch_internals.py"]


def test_import_makes_no_file_process_or_cuda_call(tmp_path):
    code = """if True:
        import gc, os, sys, torch
        events, environment = set(), dict(os.environ)
        torch.cuda.is_available = torch.cuda._lazy_init = lambda: events.add("cuda")
        def record(event, args):
            if event in ("subprocess.Popen", "os.fork", "os.mkdir") or (event == "open" and args[2] & os.O_CREAT):
                events.add(event)
        sys.addaudithook(record)
        import jit_kernel
        same = os.environ == environment and gc.isenabled()
        print(events, same, {"torch._dynamo", "transformers", "jit_kernel.testing"} & set(sys.modules))"""
    printed = python(code, HOME=tmp_path, JIT_KERNEL_CACHE_DIR=tmp_path / "cache", PYTHONDONTWRITEBYTECODE=1)
    assert printed == "set() True set()" and not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_child_forked_after_import_and_prewarm_can_use_the_gpu():
    code = """if True:
        import os, torch, jit_kernel as jk
        jk.prewarm("upload", arch=90)
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
        else:
            os._exit(int(jk.gelu_quick(torch.zeros(8, device="cuda")).sum().item()))"""
    assert python(code) == "0"
