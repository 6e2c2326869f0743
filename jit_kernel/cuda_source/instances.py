"""Leads from the symbol of a kernel's instance, as the C++ compiler mangled it, to C++ that names it for NVRTC."""

import ctypes
import functools
import re
import struct

_ANONYMOUS = "(anonymous namespace)::"
_ONLY_IN_SYMBOLS = re.compile(r"\[abi:\w+\]|\b(_INTERNAL_\w+|(THRUST|CUB)_\d+_(SM_)?[\d_]+(NS)?)::")


@functools.cache
def _libraries() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    cxx = ctypes.CDLL("libstdc++.so.6")
    cxx.__cxa_demangle.restype = ctypes.c_void_p
    return cxx, ctypes.CDLL(None)


def demangle(symbol: str) -> str:
    """Returns the symbol itself if it is not mangled, or has over 1,024 characters.

    ABI tags and nvcc's private scopes go, and so do the namespaces in which thrust and cub spell the architecture.
    """
    cxx, libc = _libraries()
    address = cxx.__cxa_demangle(symbol.encode(), None, None, None) if symbol.startswith("_Z") else None
    if not address:
        return symbol
    text = ctypes.string_at(address).decode()
    libc.free(ctypes.c_void_p(address))
    return _ONLY_IN_SYMBOLS.sub("", text)


def without_anonymous(text: str) -> str:
    return text.replace(_ANONYMOUS, "")


def split_signature(signature: str) -> tuple[str, str]:
    """Returns the name with its template arguments, and the parenthesised parameters if the symbol has them."""
    depth, start = 0, len(signature)
    for at in reversed(range(len(signature)) if signature.endswith(")") else ()):
        depth += (signature[at] == ")") - (signature[at] == "(")
        if not depth:
            start = at
            break
    # The result's type ends at the last space outside all brackets.
    name, begin = signature[:start], 0
    for found in re.finditer(r"\)[<>]=?\(|[<(>) ]", name):  # it writes a comparison as (a)>(b)
        depth += (found[0] in ("<", "(")) - (found[0] in (">", ")"))
        begin = found.end() if found[0] == " " and not depth else begin
    return name[begin:], signature[start:]


def bare_name(signature: str) -> str:
    """Returns the kernel's name without its namespaces and its template arguments."""
    return split_signature(signature)[0].partition("<")[0].rpartition("::")[2]


def are_one_instance(*signatures: str) -> bool:
    """Under NVRTC, libcu++ stands in for some of namespace std."""
    return len({re.sub(r"\bcuda::std::__\d+::", "std::", split_signature(each)[0]) for each in signatures}) == 1


def _float_literal(found: re.Match[str]) -> str:
    [value] = struct.unpack(f">{found[1][0]}", bytes.fromhex(found[2]))
    return f"({found[1]}){value.hex()}"


def expression_of(name: str) -> str:
    """Turns into C++ what the demangler writes in a notation of its own."""
    name = re.sub(r"-9223372036854775808(l+)", r"(-9223372036854775807\1 - 1)", without_anonymous(name))
    name = re.sub(r"\((float|double)\)\[([0-9a-f]{8}|[0-9a-f]{16})\]", _float_literal, name)
    while found := re.search(r"&\(((?:[^()]|\([^()]*\))+)\)", name):  # as in `&(float f<float>(float))`
        name = name.replace(found[0], f"&{split_signature(found[1])[0]}")
    return name


def address_of(signature: str, *, is_overloaded: bool) -> str:
    """Returns C++ for an instance's address, as it would be written at the end of the file."""
    name, parameters = split_signature(signature)
    address = f"&{expression_of(name)}"
    # GCC drops the namespace of a trait such as std::is_same_v. Such overloads mostly exclude each other anyway.
    can_be_spelled = parameters and not re.search(r"enable_if<.*(?<![\w:])\w+_v<", parameters)
    if can_be_spelled and ("<" not in name or is_overloaded):
        return f"static_cast<void (*){without_anonymous(parameters)}>({address})"
    return address


def objection_to(signature: str) -> str | None:
    """Says why only nvcc can build this instance."""
    name = without_anonymous(split_signature(signature)[0])
    if name.startswith("_Z"):
        return "a kernel's name is too long or too intricate to demangle"
    if name.startswith(("cub::", "thrust::")):
        return f"its host code runs an algorithm of {name.partition('::')[0]}'s"
    if re.search(r"\{lambda|\{unnamed|\)( const)?::\w", name):
        return f"a template argument of {name.partition('<')[0]} is a lambda or a local type, which has no name outside"
    return None
