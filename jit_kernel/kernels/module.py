"""`Module`: a CUDA file as it is, whose kernels are launched from Python."""

import contextlib
import os
import re
import sys
import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..errors import CompileError
from ..loader import resolve
from ..loader.load_jit import Flags, Paths, as_flags, as_paths, as_sources
from ..specs.spec import Spec
from ..torch_bridge import gpu, native
from ..torch_bridge.gpu import Device
from .axes import CUDA_TYPES, spell
from .kernel import Kernel, device_options
from .launch.compiled import CompiledKernel
from .launch.launchable import Launchable, errors_named
from .launch.variables import SharedVariables, new_token, whole_spec
from .launch.wrappers import Strided
from .template import KERNELS, Template, Unlisted, for_device
from .variants import LaunchedFromPython, Values

if TYPE_CHECKING:
    from ..cuda_source.program import Program

_modules: "weakref.WeakValueDictionary[str, Module]" = weakref.WeakValueDictionary()


def _program(spec: Spec) -> "Program":
    from ..cuda_source import sources  # a warm load never needs the scanner

    return sources.inspect(spec)


def _identifier(text: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", text, flags=re.ASCII)


class Module:
    """A CUDA file with all that it has: torch's headers, host code, several kernels, templates.

    Only its device code is built, one kernel at a time, when that is first needed.

    Args:
        path, source: The file, or its text. Relative paths start at the working directory.
        extra_include_paths, extra_cuda_cflags: As nvcc would get them. torch's and CUDA's headers are found anyway.
        compiler, arch_specific: As for `Kernel`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        source: str | None = None,
        extra_include_paths: Paths = None,
        extra_cuda_cflags: Flags = None,
        compiler: str | None = None,
        arch_specific: bool = False,
    ) -> None:
        if (path is None) == (source is None):
            raise TypeError("Module takes either the path of a file or source=")
        if path is not None and not os.path.isfile(os.fspath(path)):
            hint = "; give code as source=" if "__global__" in str(path) else ""
            raise FileNotFoundError(f"Module: {str(path)[:300]!r} is not a file{hint}")
        files = as_paths("path", None if path is None else [path], Path.cwd())
        base = Spec(
            markers=(_identifier(files[0].stem) if files else "module",),
            device_files=files,
            device_sources=as_sources("source", None if source is None else [source]),
            include_paths=as_paths("extra_include_paths", extra_include_paths, Path.cwd()),
            is_module=True,
            **device_options(extra_cuda_cflags, compiler, arch_specific),
        )
        # A string may be declared again with other code, as when a notebook cell is edited.
        owner = (
            " ".join(map(str, (*files, *base.cuda_cflags))) if files else sys._getframe(1).f_globals.get("__name__", "")
        )
        self._declare(base, owner, new_token())

    def _declare(self, base: Spec, owner: str, token: str) -> None:
        self._base, self._owner, self._token = base, owner, token
        self._kernels: dict[str, ModuleKernel] = {}
        self._all = KERNELS[base.markers[0], owner] = _AllKernels(self)
        self._variables = SharedVariables(token, lambda arch: self._all._spec(arch, {}), self._instances)
        _modules[token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._base, self._owner, self._token, list(self._kernels))

    def __repr__(self) -> str:
        return f"Module({str(self._base.files[0])!r})" if self._base.files else "Module(source=...)"

    def _instances(self) -> list[str]:
        return [expression for expression in list(self._kernels) if "<" in expression]

    @property
    def kernel_names(self) -> list[str]:
        """As written in the source, with their namespaces."""
        return _program(self._all._spec(gpu.device_arch() if gpu.available() else "90", {})).kernel_names

    def kernel(self, expression: str) -> Kernel[CompiledKernel]:
        """The kernel that this C++ expression names. Type arguments that it leaves out are deduced at each launch."""
        with contextlib.suppress(KeyError, TypeError):
            return self._kernels[expression]
        if "@" in as_flags("a kernel's expression", [expression])[0] or not expression.strip():
            raise ValueError(f"a kernel's expression must be C++, got {expression!r}")
        return self._kernels.setdefault(expression, ModuleKernel(self, expression))

    def symbol(self, name: str, *, device: Device = None) -> Tensor:
        """A tensor over a `__constant__` or `__device__` variable, on `device` or else the current GPU."""
        with errors_named(self._base.markers[0]):
            return self._variables.tensor(name.removeprefix("::"), gpu.device_index(device))


def _unpickle(base: Spec, owner: str, token: str, expressions: list[str]) -> Module:
    if not (module := _modules.get(token)):
        (module := Module.__new__(Module))._declare(base, owner, token)
    for expression in expressions:
        module.kernel(expression)
    return module


def _type_of(arg: object) -> object:
    tensor = arg.tensor if isinstance(arg, Strided) else arg
    return tensor.dtype if isinstance(tensor, Tensor) else type(arg)


def _spelled_type(arg: object) -> str:
    """As cuda_source/entries.py takes it."""
    kind = _type_of(native.as_python(arg))
    if isinstance(kind, type):
        return kind.__name__ if kind in (int, float, bool) else "other"
    return f"{spell(kind)}*"


class ModuleKernel(Kernel[CompiledKernel]):
    """Its variants are told apart by the types of the arguments, if it deduces any, and else there is one."""

    def __init__(self, module: Module, expression: str) -> None:
        Launchable.__init__(self)
        Template.__init__(self, replace(module._base, entry=expression.strip()), {}, CUDA_TYPES)
        self.name = _identifier(expression.partition("<")[0].rpartition("::")[2].strip())
        self._module, self._expression = module, expression
        self._deduces: bool | None = None
        self._loader = LaunchedFromPython(self.name, self._spec_for, module._variables.place)
        KERNELS[self.name, f"{module._owner} {expression}"] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Module.kernel, (self._module, self._expression)

    def _spec_for(self, arch: str, values: Values) -> Spec:
        spec = self._spec(arch, {})
        return replace(spec, entry=f"{spec.entry} @ {values[0]}") if values else spec

    def _is_open(self, device: int, types: Values) -> bool:
        """The cache tells, if it has either build."""
        plain = self._spec_on(device, {})
        if resolve.is_cached(plain):
            return False
        if resolve.is_cached(for_device(self._spec_for(gpu.device_arch(device), types), device)):
            return True
        resolve.expect_build(plain)
        with contextlib.suppress(CompileError):  # nvcc may yet take it
            return _program(plain).entry(str(plain.entry)).is_open
        return False

    def _deduced(self, device: int, args: tuple[Any, ...]) -> tuple[Values, tuple[object, ...] | None]:
        types = (",".join(map(_spelled_type, args)),)
        if self._deduces is None:
            self._deduces = self._is_open(device, types)
        return (types, tuple(map(_type_of, args))) if self._deduces else ((), None)

    def _specs(self, arch: str, variant: Mapping[str, Any]) -> list[Spec]:
        spec = self._spec(arch, {})
        try:
            program = _program(spec)
        except CompileError:
            return [spec]
        if program.entry(label := str(spec.entry)).lacks_arguments:
            raise Unlisted(
                f'{label} deduces its template arguments, so name an instance, as in kernel("{self.name}<float>"), '
                "or prewarm from a record"
            )
        return [spec, whole_spec(spec, self._module._instances())] if program.tail([label]).state else [spec]


class _AllKernels(Template):
    """What `prewarm` builds for a module: its plain kernels, the instances that were named, and its variables."""

    def __init__(self, module: Module) -> None:
        super().__init__(module._base, {}, CUDA_TYPES)
        self._module = module

    def _specs(self, arch: str, variant: Mapping[str, Any]) -> list[Spec]:
        spec, instances = self._spec(arch, {}), self._module._instances()
        program = _program(replace(spec, group=tuple(instances)))
        labels = [*program.plain_kernels, *(each for each in instances if not program.entry(each).lacks_arguments)]
        has_state = program.variable_names or program.tail(labels).state
        whole = [whole_spec(spec, instances)] if has_state else []
        if not (labels or whole):
            raise Unlisted(f"{self.name} has no plain kernel, so name an instance of one, or prewarm from a record")
        return [*(replace(spec, entry=label.strip()) for label in labels), *whole]
