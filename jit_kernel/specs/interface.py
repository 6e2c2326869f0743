"""What Python knows of a cubin: its entry points, their parameters, and its variables. A manifest stores it."""

import re
from typing import Any, Literal, NamedTuple

Kind = Literal["number", "pointer", "struct", "vector", "array", "accessor", "tensor_map", "opaque"]

# DLPack's type codes and bits, by torch's names.
DLPACK_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
}
DTYPE_NAMES = {code: name for name, code in DLPACK_TYPES.items()}

# The classes that hold one number, in CUDA, torch, CUTLASS and our headers. Debug information has no namespaces.
_WRAPPERS = {
    "float16": "__half|Half|half_t|f16",
    "bfloat16": "__nv_bfloat16|BFloat16|bfloat16_t|bf16",
    "float8_e4m3fn": "__nv_fp8_e4m3|Float8_e4m3fn|float_e4m3_t|e4m3",
    "float8_e5m2": "__nv_fp8_e5m2|Float8_e5m2|float_e5m2_t",
}
_VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double|dim|__half|__nv_bfloat16)([1-4])(_\d\da)?")
_FLOAT_ELEMENTS = {"float": "float32", "double": "float64", "__half": "float16", "__nv_bfloat16": "bfloat16"}


class Parameter(NamedTuple):
    """Or a field of one. An opaque one, such as a bit-field or a struct with no known layout, can only be bytes."""

    kind: Kind
    size: int
    spelling: str = ""  # of its class, or of what it points to
    dtypes: tuple[str, ...] = ()  # that of a number; those that a pointer takes, or none for any
    alignment: int = 1  # that a pointer must have
    is_written: bool = False
    fields: tuple["Parameter", ...] = ()  # an array has one, for all its elements
    name: str = ""
    offset: int = 0


class EntryPoint(NamedTuple):
    symbol: str
    parameters: tuple[Parameter, ...]
    is_plain: bool = False  # neither a template nor overloaded
    syncs_grid: bool = False


class Variable(NamedTuple):
    symbol: str
    dtype: str
    shape: tuple[int, ...]


class Interface(NamedTuple):
    entries: dict[str, EntryPoint]  # by label
    variables: dict[str, Variable]  # only of a whole module
    state: dict[str, bool]  # the variables that the entries may use, each with whether a kernel can write it

    def to_json(self) -> dict[str, Any]:
        return {name: _to_json(value) for name, value in self._asdict().items()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Interface":
        entries = {
            label: EntryPoint(**entry | {"parameters": tuple(map(_parameter, entry["parameters"]))})
            for label, entry in fields["entries"].items()
        }
        variables = {
            name: Variable(**each | {"shape": tuple(each["shape"])}) for name, each in fields["variables"].items()
        }
        return cls(entries, variables, fields["state"])


def _to_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        defaults = value._field_defaults
        return {name: _to_json(each) for name, each in value._asdict().items() if each != defaults.get(name)}
    if isinstance(value, dict):
        return {name: _to_json(each) for name, each in value.items()}
    return list(map(_to_json, value)) if isinstance(value, tuple) else value


def _parameter(fields: dict[str, Any]) -> Parameter:
    listed = Parameter(**fields)
    return listed._replace(dtypes=tuple(listed.dtypes), fields=tuple(map(_parameter, fields.get("fields", ()))))


def number(dtype: str) -> Parameter:
    return Parameter("number", DLPACK_TYPES[dtype][1] // 8, dtypes=(dtype,))


def known_class(spelling: str, size: int) -> Parameter | None:
    """One whose layout follows from its name."""
    name = spelling.rpartition("::")[2]
    for dtype, pattern in _WRAPPERS.items():
        if re.fullmatch(pattern, name) and size == number(dtype).size:
            return number(dtype)._replace(spelling=spelling)
    if (name, size) == ("CUtensorMap_st", 128):
        return Parameter("tensor_map", size, "CUtensorMap", is_written=True)
    if vector := _VECTOR.fullmatch(spelling):
        is_unsigned, kind, count = vector[1] or vector[2] == "dim", vector[2], int(vector[3])
        dtype = _FLOAT_ELEMENTS.get(kind) or f"{'uint' if is_unsigned else 'int'}{8 * size // count}"
        if dtype in DLPACK_TYPES and size == count * (element := number(dtype)).size:
            fields = (element._replace(name=axis, offset=at * element.size) for at, axis in enumerate("xyzw"[:count]))
            return Parameter("vector", size, spelling, fields=tuple(fields))
    return None


def element_dtypes(target: Parameter) -> tuple[str, ...]:
    """Those of the tensors that hold such values. None stand for any."""
    name = target.spelling.rpartition("::")[2]
    if name in ("complex<float>", "complex<double>"):
        return (f"complex{8 * target.size}", f"float{4 * target.size}")
    if target.kind == "vector":
        return target.fields[0].dtypes + ((f"complex{8 * target.size}",) if name in ("float2", "double2") else ())
    return target.dtypes if target.kind == "number" else ()


def pointer_to(target: Parameter, alignment: int, is_written: bool) -> Parameter:
    return Parameter("pointer", 8, target.spelling, element_dtypes(target), alignment, is_written)
