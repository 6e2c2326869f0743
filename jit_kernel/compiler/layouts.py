"""Reads the layouts of struct parameters from the debug information that device/signature.cuh asks for."""

import io
import re
from collections.abc import Iterator

from elftools.dwarf.die import DIE
from elftools.dwarf.dwarf_expr import DWARFExprParser
from elftools.elf.elffile import ELFFile

from ..cuda_source.instances import demangle
from ..specs.dtypes import DTYPES
from ..specs.interface import Parameter, known_class, number, pointer_to

_TRANSPARENT = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type", "DW_TAG_restrict_type")
_CLASSES = ("DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type")
_STD_ARRAY_MEMBERS = ("_M_elems", "__elems_")  # in libstdc++ and in libcu++
_ENCODINGS = {2: "bool", 4: "float{}", 5: "int{}", 6: "int{}", 7: "uint{}", 8: "uint{}"}  # DW_ATE_*


def _value(die: DIE, attribute: str) -> int:
    return die.attributes[attribute].value if attribute in die.attributes else 0


def _name(die: DIE) -> str:
    return die.attributes["DW_AT_name"].value.decode(errors="replace") if "DW_AT_name" in die.attributes else ""


def _type_name(die: DIE) -> str:
    """Leaves out its namespaces. CUDA 12 mangles the name of a class that has any, or that is a template."""
    name = _name(die)
    return re.sub(r"^(\w+::)+", "", demangle(name)) if name.startswith("_Z") else name


def _type_of(die: DIE) -> tuple[DIE, bool]:
    """Returns the type behind any typedefs, and whether it is const."""
    is_const = False
    while "DW_AT_type" in die.attributes:
        die = die.get_DIE_from_attribute("DW_AT_type")
        is_const |= die.tag == "DW_TAG_const_type"
        if die.tag not in _TRANSPARENT:
            break
    return die, is_const


def _offset(member: DIE) -> int | None:
    """Returns None for a static member or a virtual base."""
    attribute = member.attributes.get("DW_AT_data_member_location")
    if not attribute or isinstance(attribute.value, int):
        return attribute.value if attribute else None
    steps = DWARFExprParser(member.cu.structs).parse_expr(attribute.value)
    return steps[0].args[0] if [step.op_name for step in steps] == ["DW_OP_plus_uconst"] else None


def _fields(owner: DIE, start: int) -> Iterator[Parameter]:
    """Includes the fields of its bases and of its unnamed members."""
    for member in owner.iter_children():
        if member.tag not in ("DW_TAG_member", "DW_TAG_inheritance"):
            continue
        inner, offset, name = _type_of(member)[0], _offset(member), _name(member)
        name = name.removeprefix("jit_kernel_")  # the scanner renames `pow` and the like
        name = "" if name.startswith("__b_") else name  # nvcc writes a base as a member
        if name.startswith(("_vptr", "__vptr", "__v_")) or (offset is None and member.tag == "DW_TAG_inheritance"):
            raise NotImplementedError
        if offset is None:
            continue
        if "DW_AT_bit_size" in member.attributes:
            yield from [Parameter("opaque", 0, "a bit-field", name=name, offset=start + offset)] if name else []
        elif name:
            yield _described(inner)._replace(name=name, offset=start + offset)
        elif inner.tag in _CLASSES:
            yield from _fields(inner, start + offset)


def _struct(die: DIE, size: int) -> Parameter:
    name = _type_name(die)
    try:
        fields = list(_fields(die, 0))
    except NotImplementedError:  # Python cannot fill in a table of virtual functions
        return Parameter("opaque", size, name)
    if len(fields) == 1 and fields[0].name in _STD_ARRAY_MEMBERS and fields[0].size == size:
        return fields[0]._replace(name="")
    seen: set[str] = set()
    for index, field in reversed(list(enumerate(fields))):
        while fields[index].name in seen:  # a base's, which another hides
            fields[index] = field._replace(name=f"base.{fields[index].name}")
        seen.add(fields[index].name)
    is_accessor = "PackedTensorAccessor" in name and [each.name for each in fields] == ["data_", "sizes_", "strides_"]
    return Parameter("accessor" if is_accessor else "struct", size, name, fields=tuple(fields))


def _plain(die: DIE) -> Parameter:
    """Describes a type without looking into a struct."""
    size, dtype = _value(die, "DW_AT_byte_size"), ""
    if die.tag == "DW_TAG_base_type":
        dtype = _ENCODINGS.get(_value(die, "DW_AT_encoding"), "").format(8 * size)
    elif die.tag == "DW_TAG_enumeration_type":  # whose underlying type is not recorded
        is_unsigned = any(_value(each, "DW_AT_const_value") >= 1 << 8 * size - 1 for each in die.iter_children())
        dtype = f"{'uint' if is_unsigned else 'int'}{8 * size}"
    if dtype in DTYPES:
        return number(dtype)
    name = _type_name(die)
    return known_class(name, size) or Parameter("opaque", size, name)


def _described(die: DIE) -> Parameter:
    if die.tag in ("DW_TAG_pointer_type", "DW_TAG_reference_type"):
        inner, is_const = _type_of(die)
        if inner.tag == "DW_TAG_subroutine_type":
            return Parameter("opaque", 8, "a pointer to a function")
        target = _plain(inner)
        is_known = target.kind in ("number", "vector") and target.spelling != "dim3"
        return pointer_to(target, min(target.size & -target.size, 16) if is_known else 1, not is_const)
    if die.tag == "DW_TAG_array_type":
        array = _described(_type_of(die)[0])
        for extent in reversed(list(die.iter_children())):
            count = _value(extent, "DW_AT_count")
            count = _value(extent, "DW_AT_upper_bound") + 1 if "DW_AT_upper_bound" in extent.attributes else count
            array = Parameter("array", count * array.size, fields=(array,))
        return array
    plain = _plain(die)
    is_defined = die.tag in _CLASSES and "DW_AT_declaration" not in die.attributes
    return _struct(die, plain.size) if plain.kind == "opaque" and is_defined else plain


def read(cubin: bytes) -> dict[tuple[int, int], Parameter]:
    """Returns the layouts by the index of the entry and of the parameter."""
    found = {}
    for unit in ELFFile(io.BytesIO(cubin)).get_dwarf_info(relocate_dwarf_sections=False).iter_CUs():
        for die in unit.iter_DIEs():
            if die.tag == "DW_TAG_subprogram" and (shown := re.match(r"show_layout<(\d+), ?(\d+),", _name(die))):
                for child in die.iter_children():
                    if child.tag == "DW_TAG_formal_parameter":
                        found[int(shown[1]), int(shown[2])] = _described(_type_of(child)[0])
    return found
