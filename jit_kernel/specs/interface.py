"""What Python knows of a cubin: its entry points, their parameters, and its variables. A manifest stores it."""

import re
from typing import Any, Literal, NamedTuple

from .dtypes import DTYPES

ParameterKind = Literal["number", "pointer", "struct", "vector", "array", "accessor", "tensor_map", "opaque"]

# The classes that hold one real number. Debug information has no namespaces.
_NUMBER_CLASSES = {
    spelling.rpartition("::")[2]: dtype.name
    for dtype in DTYPES.values()
    for spelling in dtype.classes
    if not dtype.is_complex
}
_VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double|dim|__half|__nv_bfloat16)([1-4])(_\d\da)?")


class Parameter(NamedTuple):
    """A parameter or a field. An opaque one, such as a bit-field or a struct of unknown layout, can only be bytes."""

    kind: ParameterKind
    size: int
    spelling: str = ""  # of its class, or of what it points to
    dtypes: tuple[str, ...] = ()  # that of a number; those that a pointer takes, or none for any
    alignment: int = 1  # that a pointer must have
    is_written: bool = False
    fields: tuple["Parameter", ...] = ()  # an array has one, for all its elements
    name: str = ""
    offset: int = 0
    default: str | None = None  # the bytes of its default argument in hex, if this build leaves it to that


class EntryPoint(NamedTuple):
    symbol: str
    parameters: tuple[Parameter, ...]
    is_plain: bool = False  # neither a template nor overloaded
    syncs_grid: bool = False


class DeviceVariable(NamedTuple):
    symbol: str
    dtype: str
    shape: tuple[int, ...]


class Interface(NamedTuple):
    entries: dict[str, EntryPoint]  # by label
    variables: dict[str, DeviceVariable]  # only of a whole module
    state: dict[str, bool]  # the variables that the entries may use, each with whether they may write it

    def to_json(self) -> dict[str, Any]:
        return {name: _to_json(value) for name, value in self._asdict().items()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Interface":
        entries = {
            label: EntryPoint(**entry | {"parameters": tuple(map(_parameter, entry["parameters"]))})
            for label, entry in fields["entries"].items()
        }
        variables = {
            name: DeviceVariable(**each | {"shape": tuple(each["shape"])}) for name, each in fields["variables"].items()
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
    return Parameter("number", DTYPES[dtype].bits // 8, dtypes=(dtype,))


def known_class(spelling: str, size: int) -> Parameter | None:
    """Describes a class whose layout follows from its name."""
    name = spelling.rpartition("::")[2]
    if name in _NUMBER_CLASSES and size == number(_NUMBER_CLASSES[name]).size:
        return number(_NUMBER_CLASSES[name])._replace(spelling=spelling)
    if (name, size) == ("CUtensorMap_st", 128):
        return Parameter("tensor_map", size, "CUtensorMap", is_written=True)
    if vector := _VECTOR.fullmatch(spelling):
        is_unsigned, kind, count = vector[1] or vector[2] == "dim", vector[2], int(vector[3])
        integer = f"{'uint' if is_unsigned else 'int'}{8 * size // count}"
        dtype = next((each.name for each in DTYPES.values() if each.cuda == kind), integer)
        if dtype in DTYPES and size == count * number(dtype).size:
            element = number(dtype)
            fields = (element._replace(name=axis, offset=at * element.size) for at, axis in enumerate("xyzw"[:count]))
            return Parameter("vector", size, spelling, fields=tuple(fields))
    return None


def element_dtypes(target: Parameter) -> tuple[str, ...]:
    """Returns the dtypes of the tensors that hold such values, or none if any dtype will do."""
    name = target.spelling.rpartition("::")[2]
    if name in ("complex<float>", "complex<double>"):
        return (f"complex{8 * target.size}", f"float{4 * target.size}")
    if target.kind == "vector":
        return target.fields[0].dtypes + ((f"complex{8 * target.size}",) if name in ("float2", "double2") else ())
    return target.dtypes if target.kind == "number" else ()


def pointer_to(target: Parameter, alignment: int, is_written: bool) -> Parameter:
    return Parameter("pointer", 8, target.spelling, element_dtypes(target), alignment, is_written)
