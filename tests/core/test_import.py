"""What importing does not do, and which layer may import which."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import jit_kernel as jk
from jit_kernel.loader.bare import bare_command
from jit_kernel.specs.spec import INCLUDE_DIR

from .support import python

PACKAGE = Path(jk.__file__).parent
# A module may import from its own folder and from the rows below it. Folders in one row know nothing of each other.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["__init__", "testing", "cpp_extension"],
    ["sglang", "packages"],
    ["prewarming"],
    ["patcher"],
    ["generate"],
    ["patching"],
    ["models", "reference"],
    ["ops"],
    ["kernels"],
    ["loader"],
    ["cache", "compiler"],
    ["cuda_source", "torch_bridge"],
    ["specs", "ffi"],
    ["arch", "settings"],
    ["errors", "once"],
]
ROW = {name: index for index, row in enumerate(LAYERS) for name in row}
SOURCES = {file.relative_to(PACKAGE).with_suffix("").parts: file.read_text() for file in PACKAGE.rglob("*.py")}


def imported_by(parts, text):
    """The modules of ours that a module imports anywhere, each as the parts of its path."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*parts[: len(parts) - node.level], *filter(None, (node.module or "").split(".")))
            for alias in node.names:
                paths = [(*base, alias.name), (*base, alias.name, "__init__"), base, (*base, "__init__")]
                yield next(path for path in paths if path in SOURCES)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for name in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                assert name.split(".")[0] not in ("jit_kernel", "tools", "tests", "examples"), parts
                assert not name.startswith("transformers") or parts[0] == "generate", parts


def upward_imports(sources):
    edges = ((parts, other) for parts, text in sources.items() for other in imported_by(parts, text))
    return [(parts, other) for parts, other in edges if parts[0] != other[0] and ROW[other[0]] <= ROW[parts[0]]]


def test_python_imports_run_one_way():
    assert upward_imports(SOURCES) == []
    assert [parts for parts, text in SOURCES.items() if "os.environ" in text] == [("settings",)]


@pytest.mark.parametrize(
    ("where", "line"),
    [
        ("cache/store", "from ..compiler import nvrtc"),
        ("compiler/build", "def late():\n    from ..cache.store import Cache"),
        ("cuda_source/tokens", "from .. import kernels"),
        ("patching/steps/norms", "from ...generate import loop"),
    ],
)
def test_a_planted_upward_import_is_found(where, line):
    assert len(upward_imports({tuple(where.split("/")): line})) == 1


def test_no_modules_import_each_other_in_a_circle():
    """Not even for their types."""
    graph = {parts: set(imported_by(parts, text)) - {parts} for parts, text in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_a_fork_cannot_fall_inside_a_late_import():
    """The child would inherit a module's import lock, held by a thread that it does not have."""
    late = []
    for parts, text in SOURCES.items():
        tree = ast.parse(text)
        guards = (
            each for each in ast.walk(tree) if isinstance(each, ast.With) and "no_fork" in ast.unparse(each.items)
        )
        guarded = {node for guard in guards for node in ast.walk(guard)}
        functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
        imports = (
            node for each in functions for node in ast.walk(each) if isinstance(node, (ast.Import, ast.ImportFrom))
        )
        # SGLang has imported its own modules before it calls a hook.
        late += [(parts, node.lineno) for node in imports if node not in guarded and parts[0] != "sglang"]
    assert late == []


def test_no_two_classes_share_a_name():
    trees = map(ast.parse, SOURCES.values())
    names = Counter(
        node.name.lstrip("_") for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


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


def test_a_helper_process_starts_without_torch_and_numpy(tmp_path, monkeypatch):
    (tmp_path / "helper.py").write_text(
        "import sys, jit_kernel.loader.lazy_main, jit_kernel.packages.nvcc\n"
        "def main(names): print([name for name in names if name in sys.modules])"
    )
    monkeypatch.syspath_prepend(tmp_path)
    command = [*bare_command(sys.executable, "helper"), "torch", "numpy", "tvm_ffi"]
    assert subprocess.check_output(command, text=True) == "['tvm_ffi']\n"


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
