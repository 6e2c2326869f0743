import compileall
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from jit_kernel.cache.store import PREBUILT
from jit_kernel.compiler import toolchain
from jit_kernel.errors import ToolchainError
from jit_kernel.kernels.template import KERNELS
from jit_kernel.loader import host_runtime
from jit_kernel.ops.machinery import builtin_kernel
from jit_kernel.ops.machinery.op import OPS, PRIVATE_OPS
from jit_kernel.testing.emulation import emulating
from jit_kernel.torch_bridge import gpu, native

from .watching import Watched

ROOT = Path(__file__).parent.parent
pytest_plugins = ["pytester"]

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked as slow")


def pytest_configure(config):
    """Tests with an empty cache then start from a prebuilt runtime, as users do, also after a header was edited."""
    if not hasattr(config, "workerinput"):
        host_runtime.prebuild(PREBUILT.root)
        compileall.compile_dir(ROOT / "jit_kernel", quiet=2)  # for child processes, where Python is set to keep none


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """One cache for all workers, apart from the user's. Caches named as read-only still serve."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "JIT_KERNEL_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
        )
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache for this test and its child processes."""
    monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("JIT_KERNEL_READONLY_CACHE_DIRS", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def emulated():
    """Kernels run on CPU tensors during this test. Gives the emulated device, which remembers its last launch."""
    with emulating(device := Watched()):
        yield device


@pytest.fixture
def nvcc():
    try:
        return toolchain.find_cuda("90", "nvcc")
    except ToolchainError as error:
        pytest.skip(f"needs nvcc: {error}"[:80])


@pytest.fixture
def cccl():
    compiler = toolchain.find_cuda("90", *toolchain.device_compiler_kinds())
    if compiler.kind == "NVRTC" and not any((each / "cub").is_dir() for each in toolchain.nvrtc_header_dirs(compiler)):
        pytest.skip("needs CCCL")


@pytest.fixture(autouse=True)
def forget_declared_kernels():
    for name, owner in list(KERNELS):
        if owner != builtin_kernel.OWNER:
            del KERNELS[name, owner]


@pytest.fixture
def launched(monkeypatch):
    """The kernel and variant of each call of a built-in op. No call stays native, which would hide it."""
    seen, launcher = [], builtin_kernel.BuiltinKernel.launcher

    def noted(kernel, *args):
        seen.append((kernel, args[-1]))
        return launcher(kernel, *args)

    for op in (*OPS.values(), *PRIVATE_OPS.values()):
        op._accept = op._accept or (host_runtime.load() and op._bind())
        monkeypatch.setitem(op.routes, False, op._call_in_python)
        monkeypatch.setattr(op, "launch_if_known", native._unknown)
    monkeypatch.setattr(builtin_kernel.BuiltinKernel, "launcher", noted)
    return seen


@pytest.fixture(scope="session")
def smol():
    """The folder of a small pretrained model."""
    pytest.importorskip("transformers", reason="needs transformers")
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {type(error).__name__}")


def _device_fixture(*names):
    @pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] * (name == "cuda")) for name in names])
    def fixture(request):
        if request.param == "emulated":
            request.getfixturevalue("emulated")
        return "cuda" if request.param == "cuda" else "cpu"

    return fixture


device = _device_fixture("cpu", "emulated", "cuda")  # the reference implementations, and the kernels in both ways
kernel_device = _device_fixture("emulated", "cuda")
real_device = _device_fixture("cpu", "cuda")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("big"):
            item.add_marker(pytest.mark.xdist_group("big"))  # one at a time


def pytest_runtest_teardown(item):
    """Workers share one GPU, so none may hoard what a large test has freed."""
    if item.get_closest_marker("gpu") and gpu.available() and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not (item.get_closest_marker("gpu") or item.config.getoption("--slow")):
        pytest.skip("is slow; `make test-all` runs it")
    if item.get_closest_marker("gpu") and not gpu.available():
        pytest.skip("needs an NVIDIA GPU")
    least = item.get_closest_marker("gpu") and item.get_closest_marker("from_arch")
    if least and int(gpu.device_arch()) < least.args[0]:
        pytest.skip(f"needs sm_{least.args[0]} or later")
    if item.get_closest_marker("big") and torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
