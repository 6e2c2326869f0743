"""SGLang's builds through our loader. tools/sglang_modules.py checks the flags against SGLang itself."""

import dataclasses
import importlib
import shutil
import sys
from types import ModuleType, SimpleNamespace

import pytest

import jit_kernel as jk
from jit_kernel.loader import record, resolve
from jit_kernel.sglang import loader

from .stand_ins import STOCK

_EXPORT = "#include <tvm/ffi/function.h>\n{}TVM_FFI_DLL_EXPORT_TYPED_FUNC(answer, answer);\n"


@dataclasses.dataclass
class Build:
    """What we read of SGLang's `BuildSpec`."""

    cpp_files: tuple
    cflags: tuple = ("-O0", "-DA=1 -DB='(2 + 4)'")
    include_paths: tuple = ()
    header_only: bool = True
    cuda_files = ()
    cuda_cflags, ldflags, module_args, module_name, has_device_code, compile_arch = (), (), ("a",), "a", False, None
    sources = property(lambda self: self.cpp_files)

    def translation_units(self):
        source = _EXPORT.format("".join(f'#include "{file}"\n' for file in self.cpp_files))
        return [SimpleNamespace(filename="main.cpp", is_cuda=False, source=source)]


@pytest.fixture
def server(monkeypatch, tmp_path):
    """`server.load(build)` goes through both hooks. Its sources lie in a package that is on the path."""
    (package := tmp_path / "first" / "some_server").joinpath("csrc").mkdir(parents=True)
    (package / "__init__.py").touch()
    (file := package / "csrc" / "a.h").write_text("inline int answer() { return A + B; }")
    monkeypatch.syspath_prepend(package.parent)
    settings = {}
    envs = type("Envs", (), {"__getattr__": lambda _, name: SimpleNamespace(get=lambda: settings.get(name))})()
    modules = {
        "sglang.kernels.jit.utils.compile": {"loader": SimpleNamespace(is_sail_runtime=bool, BuildSpec=Build)},
        "sglang.srt.environ": {"envs": envs},
        "msgspec.structs": {"replace": lambda build, cuda_files, **changes: dataclasses.replace(build, **changes)},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update(members)

    def load(build):
        return loader.load_jit(lambda build: loader.intercept(lambda _: STOCK, build), build)

    return SimpleNamespace(load=load, build=Build((str(file),)), settings=settings, package=package)


def test_a_module_is_built_recorded_and_found_after_its_package_has_moved(server, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_RECORD", str(file := tmp_path / "record"))
    assert server.load(server.build).answer() == 7 and str(tmp_path) not in file.read_text()
    moved = shutil.move(server.package.parent, tmp_path / "second") / "some_server"
    monkeypatch.syspath_prepend(moved.parent)
    importlib.invalidate_caches()
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    [spec] = record.read(file)
    assert spec.include_paths == (moved,) and resolve.is_cached(spec)
    server.settings["SGLANG_CRASH_ON_JIT_COMPILE"] = True
    assert server.load(Build((str(moved / "csrc" / "a.h"),))).answer() == 7


def test_what_we_cannot_take_is_left_to_sglang(server, cache, tmp_path, caplog):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc" / "a.h").touch()
    for changes in ({"cflags": ("-DA=$HOME",)}, {"include_paths": (str(tmp_path),)}, {"cflags": ("-no-such-flag",)}):
        assert server.load(dataclasses.replace(server.build, **changes)) is STOCK
    assert all(why in caplog.text for why in ("a shell would expand", "another csrc/a.h", "no-such-flag"))
    for name in ("SGLANG_JIT_FORCE_RECOMPILE", "SGLANG_CRASH_ON_JIT_COMPILE"):
        server.settings.clear()
        server.settings[name] = True
        assert server.load(server.build) is STOCK


def test_no_compile_covers_them(server, cache, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    with pytest.raises(jk.CacheError, match="sglang a is not in the cache"):
        server.load(server.build)


@pytest.mark.parametrize(
    ("file", "major", "is_known"),
    [("add_constant.cuh", 9, True), ("add_constant.cuh", 10, False), ("new.cuh", 9, False)],
)
def test_only_a_module_that_had_nvccs_machine_code_leaves_nvcc(server, file, major, is_known):
    build = Build((f"/csrc/elementwise/{file}",), header_only=False)
    build.has_device_code, build.compile_arch = True, SimpleNamespace(major=major, minor=0, suffix="a")
    assert loader.spec_of(build).prefers_nvcc is not is_known
