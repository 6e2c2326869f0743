"""`Module`: a CUDA file as it is, whose kernels are launched from Python."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..loader.load_jit import Flags, Paths, as_flags, as_paths, as_sources
from ..specs.flags import words_of
from ..specs.spec import CubinSpec, EntryName, SourceCode, Spec
from ..torch_bridge import gpu
from ..torch_bridge.gpu import Device
from .entry_kernel import EntryKernel
from .launch.launchable import errors_named
from .source import DeviceSource, device_options, read_program
from .template import KERNELS, Template, Unlisted


def _absolute(name: str, paths: Paths) -> tuple[Path, ...]:
    """Asks for the working directory only if a path is relative, since it may have been deleted."""
    return tuple(path.absolute() for path in as_paths(name, paths, Path()))


def _identifier(text: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", text, flags=re.ASCII)


class Module:
    """A CUDA file with all that it has: torch's headers, host code, several kernels, templates.

    Only its device code is built, one kernel at a time, when that is first needed.

    Args:
        path, source: The file, or its text. Relative paths start at the working directory.
        extra_include_paths, extra_cuda_cflags: As nvcc would get them. torch's and CUDA's headers are found anyway.
        compiler, arch_specific: As for `Kernel`.

    Example:
        >>> module = jk.Module("csrc/scale.cu", extra_cuda_cflags=["-O3"])
        >>> module.kernel("scale")[4, 256](x, x.numel())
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
        files = _absolute("path", None if path is None else [path])
        spec = CubinSpec(
            markers=(_identifier(files[0].stem) if files else "module",),
            device=SourceCode(files, as_sources("source", None if source is None else [source])),
            include_paths=_absolute("extra_include_paths", extra_include_paths),
            **device_options(extra_cuda_cflags, compiler, arch_specific),
        )
        # A string may be declared again with other code, as when a notebook cell is edited.
        owner = " ".join([*map(str, files), *words_of(spec.cuda_flags)])
        owner = owner if files else sys._getframe(1).f_globals.get("__name__", "")
        self._source = DeviceSource(spec, owner, is_module=True)
        self._all = _AllKernels(self._source)
        self._kernels: dict[str, EntryKernel] = {}

    def __repr__(self) -> str:
        files = self._source.spec.files
        return f"Module({str(files[0])!r})" if files else "Module(source=...)"

    @property
    def kernel_names(self) -> list[str]:
        """The kernels as the source has them, with their namespaces."""
        return read_program(self._all._spec(gpu.device_arch() if gpu.available() else "90", {})).kernel_names

    def kernel(self, expression: str) -> EntryKernel:
        """Returns the kernel that a C++ expression names. It launches and loads as a `Kernel` does.

        Args:
            expression: Such as `"scan<128, at::Half>"`. Type arguments that it leaves out are deduced at each launch.

        Example:
            >>> module.kernel("scan<128>")[blocks, 128](x, out)
        """
        with contextlib.suppress(KeyError, TypeError):
            return self._kernels[expression]
        if "@" in as_flags("a kernel's expression", [expression])[0] or not expression.strip():
            raise ValueError(f"a kernel's expression must be C++, got {expression!r}")
        if "<" in expression:
            self._source.instances[EntryName(expression.strip())] = None
        name = _identifier(expression.partition("<")[0].rpartition("::")[2].strip())
        return self._kernels.setdefault(expression, EntryKernel(self._source, expression.strip(), name, {}))

    def symbol(self, name: str, *, device: Device = None) -> Tensor:
        """Returns a tensor over a `__constant__` or `__device__` variable.

        Args:
            name: With its namespaces.
            device: Whose copy it is; by default the current GPU's. Inside `emulate()`, "cpu" names the emulated one.

        Example:
            >>> module.symbol("factor").fill_(3)
        """
        spec = self._source.spec
        with errors_named(spec.markers[0]):
            if device is None and gpu.is_emulating() and gpu.available():
                raise ValueError(
                    f"inside emulate(), the GPU and the emulator each have a {name}; "
                    "say which, as in symbol(name, device=x.device)"
                )
            return self._source.variables(spec, gpu.device_index(device)).tensor(name.removeprefix("::"))


class _AllKernels(Template):
    """Lists for `prewarm` a module's plain kernels, the instances that were named, and its variables."""

    def __init__(self, source: DeviceSource) -> None:
        super().__init__(source.spec, {})
        self._source = source
        KERNELS[self.name, source.owner] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _AllKernels, (self._source,)

    def _specs(self, arch: str, variant: Mapping[str, Any]) -> list[Spec]:
        whole = self._spec(arch, {}).with_variables(self._source.instances)
        program = read_program(whole)
        instances = (each for each in whole.instances if not program.candidates(each.expression).lacks_arguments)
        names = [*map(EntryName, program.plain_kernels), *instances]
        if not (names or program.variable_names):
            raise Unlisted(f"{self.name} has no plain kernel, so name an instance of one, or prewarm from a record")
        kernels = [replace(whole.for_entry(name, of_module=True), shared=whole) for name in names]
        return [*kernels, whole] if program.variable_names else [*kernels]
