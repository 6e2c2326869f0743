"""Checks a launch's arguments against a kernel's C++ signature, and packs them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...specs.interface import Parameter
from ...torch_bridge import gpu, native, torch_internals
from ...torch_bridge.gpu import Passed
from ..axes import spell
from . import numbers
from .numbers import describe
from .wrappers import Strided, TensorMap

_BYTES = (bytes, bytearray, memoryview)
_NOT_CONTIGUOUS = "is not contiguous, and a pointer has no strides; call contiguous(), or pass jk.strided(tensor)"


_NOTHING = torch.empty(0, device="cpu")


class _Default(bytes):
    """The value of a default argument, as the compiler has packed it."""


class _Bytes(NamedTuple):
    """Some of the bytes of one parameter."""

    view: memoryview
    parameter: int
    offset: int = 0

    def part(self, offset: int, size: int) -> "_Bytes":
        return _Bytes(self.view[offset : offset + size], self.parameter, self.offset + offset)


def device_of(tensors: Sequence[Passed]) -> int | None:
    """Returns the GPU that they are all on, or None if there are none."""
    for name, tensor, *_ in tensors:
        if gpu.index_of(tensor) is None:
            hint = "; jit_kernel.testing.emulate() runs kernels without one" if tensor.is_cpu else ""
            raise ValueError(f"{name} must be on an NVIDIA GPU, got {tensor.device}{hint}")
        if tensor.device != tensors[0].tensor.device:
            raise ValueError(
                f"{name} must be on {tensors[0].tensor.device} like {tensors[0].name}, got {tensor.device}"
            )
    return gpu.index_of(tensors[0].tensor) if tensors else None


def _overlap(a: Parameter, b: Parameter) -> bool:
    return a.offset < b.offset + b.size and b.offset < a.offset + a.size


def has_union(struct: Parameter) -> bool:
    ordered = sorted(struct.fields, key=lambda field: field.offset)
    return any(map(_overlap, ordered, ordered[1:]))


def _listed(names: Iterable[object]) -> str:
    return ", ".join(map(str, names))


class LaunchArguments:
    """The arguments of one launch. `tensors` has every tensor among them."""

    def __init__(self, parameters: Sequence[Parameter], args: Sequence[Any]) -> None:
        defaults = (each.default for each in parameters[len(args) :])
        args = [*args, *(_Default(bytes.fromhex(each)) for each in defaults if each is not None)]
        if len(args) != len(parameters):
            names = [each.name for each in parameters]
            missing = f"; {names[len(args)]} is missing" if len(args) < len(names) else ""
            raise TypeError(f"it takes {len(names)} arguments ({_listed(names)}), got {len(args)}{missing}")
        self.tensors: list[Passed] = []
        self.nulls: list[Passed] = []  # the pointers that are None
        self._maps: list[tuple[TensorMap, _Bytes]] = []
        self._values = [bytearray(parameter.size) for parameter in parameters]
        for index, (parameter, value) in enumerate(zip(parameters, args, strict=True)):
            self._pack(parameter.name, parameter, value, _Bytes(memoryview(self._values[index]), index))

    def values(self, encode: Callable[[Tensor, tuple[int, ...], int], bytes] | None) -> list[bytes]:
        """Returns each argument's bytes. Only a driver can `encode` a tensor map."""
        for tensor_map, place in self._maps:
            if encode:
                place.view[:] = encode(tensor_map.tensor, tensor_map.box, tensor_map.swizzle)
        return list(map(bytes, self._values))

    def _pack(self, name: str, parameter: Parameter, value: Any, to: _Bytes) -> None:
        if isinstance(value, _Default):
            to.view[:] = value
        elif parameter.kind == "pointer":
            to.view[:] = self._address(name, parameter, value, to).to_bytes(8, "little")
        elif isinstance(value, _BYTES) and (parameter.kind != "number" or parameter.spelling):
            value = bytes(value)
            if len(value) != parameter.size:
                raise ValueError(f"{name} must be {parameter.size} bytes, the size of its type, got {len(value)}")
            to.view[:] = value
        elif parameter.kind == "number":
            to.view[:] = numbers.packed(name, getattr(torch, parameter.dtypes[0]), value)
        elif parameter.kind == "struct" or (parameter.kind == "vector" and isinstance(value, Mapping)):
            self._pack_struct(name, parameter, value, to)
        elif parameter.kind in ("vector", "array"):
            self._pack_items(name, parameter, value, to)
        elif parameter.kind == "accessor":
            self._pack_accessor(name, parameter, value, to)
        elif parameter.kind == "tensor_map":
            self._pack_tensor_map(name, parameter, value, to)
        elif not parameter.size:
            raise TypeError(f"{name} is {parameter.spelling}, which cannot be set; give its struct as bytes")
        else:
            what = f"is {parameter.spelling or 'a struct'}, whose fields cannot be set from Python"
            raise TypeError(f"{name} {what}, so it must be {parameter.size} bytes, got {describe(value)}")

    def _tensor(self, name: str, parameter: Parameter, value: Any, to: _Bytes, or_else: str = "") -> Tensor:
        if not isinstance(value, Tensor) or (parameter.dtypes and spell(value.dtype) not in parameter.dtypes):
            of_dtype = f" of {' or '.join(parameter.dtypes)}" if parameter.dtypes else ""
            raise TypeError(f"{name} must be a tensor{of_dtype}{or_else}, got {describe(value)}")
        value = torch_internals.awaited(value)
        if not torch_internals.has_own_memory(value):
            kind = f"{value.layout} {type(value).__name__} on {value.device}"
            raise TypeError(f"{name} must be a dense tensor with memory of its own, got a {kind}")
        native.require_storage(name, value, native.byte_span(value))
        if value.is_neg() or value.is_conj():  # a copy could have other strides than the kernel is told
            raise ValueError(f"{name} must not be a negative or conjugate view; call resolve_neg() or resolve_conj()")
        if (address := value.data_ptr()) % parameter.alignment:
            raise ValueError(f"{name} must be aligned to {parameter.alignment} bytes for its type, got {address:#x}")
        self.tensors.append(Passed(name, value, parameter.is_written, (to.parameter, to.offset)))
        return value

    def _address(self, name: str, parameter: Parameter, value: Any, to: _Bytes) -> int:
        if value is None:
            self.nulls.append(Passed(name, _NOTHING, False, (to.parameter, to.offset)))
            return 0
        tensor = self._tensor(name, parameter, value.tensor if isinstance(value, Strided) else value, to, " or None")
        if not (isinstance(value, Strided) or tensor.is_contiguous()):
            raise ValueError(f"{name} {_NOT_CONTIGUOUS}")
        return tensor.data_ptr()

    def _pack_struct(self, name: str, struct: Parameter, value: Any, to: _Bytes) -> None:
        fields = {field.name: field for field in struct.fields}
        if value is None and not fields:
            return
        if not isinstance(value, Mapping):
            wanted = f"a dict of {_listed(fields)}" if fields else "None"
            raise TypeError(
                f"{name} is a struct, so it must be {wanted}, or {struct.size} bytes, got {describe(value)}"
            )
        if unknown := [key for key in value if key is not ... and key not in fields]:
            raise TypeError(f"{name} has no field {_listed(map(repr, unknown))}; its fields are {_listed(fields)}")
        if ... in value and (type(value[...]) is not int or value[...]):
            raise ValueError(f"{name}[...] must be 0, which sets the other fields to zero, got {describe(value[...])}")
        given = [field for field in struct.fields if field.name in value]
        missing = [
            key
            for key, field in fields.items()
            if key not in value and not any(_overlap(field, each) for each in given)
        ]
        if missing and ... not in value:
            raise TypeError(f"{name} lacks {_listed(missing)}; add `...: 0` to set the rest to zero")
        for index, field in enumerate(given):
            if other := next((each for each in given[:index] if _overlap(field, each)), None):
                raise ValueError(f"{name}.{other.name} and {name}.{field.name} share a union, so give only one")
            self._pack(f"{name}.{field.name}", field, value[field.name], to.part(field.offset, field.size))

    def _pack_items(self, name: str, parameter: Parameter, value: Any, to: _Bytes) -> None:
        item = parameter.fields[0]
        count, items = parameter.size // (item.size or 1), value
        if parameter.spelling == "dim3":
            items = value if isinstance(value, (tuple, list)) else [value]
            items = [*items, *[1] * (3 - len(items))] if items else items
        if not isinstance(items, (tuple, list)) or len(items) != count:
            what = f"a {parameter.spelling}" if parameter.spelling else "an array"
            raise TypeError(f"{name} is {what}, so it must be a tuple of {count}, got {describe(value)}")
        for index, each in enumerate(items):
            place = f"{name}[{index}]" if parameter.kind == "array" else f"{name}.{'xyzw'[index]}"
            self._pack(place, item, each, to.part(index * item.size, item.size))

    def _pack_accessor(self, name: str, accessor: Parameter, value: Any, to: _Bytes) -> None:
        data, sizes, strides = accessor.fields
        tensor, index = self._tensor(name, data, value, to.part(data.offset, 8)), sizes.fields[0]
        if tensor.ndim != (rank := sizes.size // index.size):
            raise ValueError(f"{name} must have {rank} dimensions, got shape {list(tensor.shape)}")
        extent = max(native.byte_span(tensor) // tensor.itemsize, *tensor.shape, *tensor.stride())
        if extent > torch.iinfo(getattr(torch, index.dtypes[0])).max:
            raise ValueError(f"{name} spans {extent} elements, too many for its accessor's {index.dtypes[0]} indices")
        to.part(data.offset, 8).view[:] = tensor.data_ptr().to_bytes(8, "little")
        for field, values in ((sizes, tuple(tensor.shape)), (strides, tensor.stride())):
            self._pack_items(name, field, values, to.part(field.offset, field.size))

    def _pack_tensor_map(self, name: str, parameter: Parameter, value: Any, to: _Bytes) -> None:
        if not isinstance(value, TensorMap):
            raise TypeError(f"{name} must be a jk.TensorMap(tensor, box), got {describe(value)}")
        try:  # the tensor may have changed since
            self._maps.append(
                (TensorMap(self._tensor(name, parameter, value.tensor, to), value.box, value.swizzle), to)
            )
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
