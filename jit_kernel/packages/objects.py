"""Compiles one CUDA file of a package into an object, which has its host half and the sources of its kernels."""

import tempfile
from dataclasses import replace
from pathlib import Path

from ..cache.key import fingerprint
from ..compiler.build import headers_read, host_half_alone
from ..compiler.toolchain import Toolchain
from ..compiler.workspace import Workspace
from ..cuda_source.tokens import NeedsNvcc
from ..loader import embedded
from ..loader.parts import CachedParts
from ..specs import device_flags, flags, folders
from ..specs.spec import INCLUDE_DIR, ObjectSpec, SourceCode

HOST_ARCH = "90"  # which only fills the macros that name one in host code


def spec_of(source: Path, options: flags.Options) -> ObjectSpec:
    """`options` are those of nvcc's command line."""
    macros = dict(each.partition("=")[::2] for each in flags.values_of(options, "-D"))
    known = [each for each in options if each.name in flags.SEARCH_OPTIONS and folders.is_known(each.value)]
    own = tuple(each for each in options if each not in known)
    if not any(flag.startswith("-std=") for flag in device_flags.for_nvcc(own)):
        own += flags.parse(["-std=c++17"])
    return ObjectSpec(
        markers=(macros.get("TORCH_EXTENSION_NAME") or source.stem,),
        arch=HOST_ARCH,
        arch_specific=device_flags.asks_for_specific_arch(own),
        cuda=SourceCode((source.absolute(),)),
        cuda_flags=device_flags.without_targets(own),
        system_paths=tuple(each.value for each in known),
    )


def compile_object(spec: ObjectSpec, tools: Toolchain) -> tuple[bytes, set[str], str]:
    """Returns the object, the files that it depends on, and warnings. Raises `CompileError` and `NeedsNvcc`."""
    device = spec.instances(0, [])
    inputs = fingerprint(device)
    with tempfile.TemporaryDirectory(prefix="jit-kernel-") as folder:
        space = Workspace(spec, tools, Path(folder))
        # Its name is in the symbol of its rows, which must differ from those of the library's other files.
        unit = space.write(f"unit_{inputs.key[:16]}.cu", space.include(spec.files[0]))
        compiler, host, scanned = host_half_alone(space, spec, unit, CachedParts(spec))
        sources = {*inputs.stamps, *headers_read(space, scanned)}
        sources = {path for path in sources if not path.startswith((*spec.system_paths, *folders.torch_folders()))}
        for path in (each for each in sources if not folders.LIBRARY.search(each.partition("/include/")[2])):
            if b"__CUDA_ARCH_LIST__" in Path(path).read_bytes():
                raise NeedsNvcc(path, "it reads __CUDA_ARCH_LIST__, but a lazy build names no architecture")
        inputs_of_link = [host.file]
        if host.rows:
            # Our own headers travel too, so that an upgrade cannot change one half alone.
            device = replace(device, cuda_flags=(*device.cuda_flags, flags.Option("-I", str(INCLUDE_DIR))))
            text = embedded.assembly(device, inputs.key, unit, host.rows, sources, space.folder)
            inputs_of_link.append(space.write("embedded.s", text))
        if fingerprint(spec.instances(0, [])) != inputs:
            raise NeedsNvcc(str(spec.files[0]), "its sources changed during the build")
        return compiler.joined(inputs_of_link), sources, host.log
