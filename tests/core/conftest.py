import pytest

from jit_kernel.torch_bridge import gpu

from .support import Compiler, Project


@pytest.fixture
def project(tmp_path, cache):
    return Project(tmp_path / "project")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    wrapper = Compiler(tmp_path / "compiler")
    monkeypatch.setenv("CXX", str(wrapper.path))
    yield wrapper
    wrapper.resume()


@pytest.fixture
def pretend_gpus(monkeypatch):
    """Stands in for GPUs of these architectures. Modules are built and loaded, but not handed to a driver."""

    def install(*archs, driver=(13, 0)):
        monkeypatch.setattr(gpu, "available", lambda: True)
        monkeypatch.setattr("jit_kernel.arch.driver_version", lambda: driver)
        monkeypatch.setattr(gpu, "device_index", lambda device=None: device or 0)
        monkeypatch.setattr(gpu, "device_arch", lambda device=None: archs[device or 0])
        monkeypatch.setattr("tvm_ffi.Module.implements_function", lambda self, name: False)

    return install
