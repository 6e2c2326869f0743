"""Reduces a translation unit to what NVRTC can take, so that its device code either means the same or fails to build.

A declaration of the user's is *live* if device code can come to use it. That holds for whatever C++ finds with no
name, such as an operator, and for every declaration of a name that live code mentions. Live declarations go to the
compiler whole, even if they need something that it lacks. Only host functions lose their bodies, and a call of one then
fails to link. The other declarations stay too, without their bodies, unless they use a name that NVRTC may lack.

torch's headers and our stand-ins for the standard library are too large for that, and give only what live code needs.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from .declarations import KEYWORDS, Declaration, Kind, Unit
from .functions import DEVICE_MACRO, Functions
from .names import HOST_NAMESPACES, Names
from .standard import opens_std
from .tokens import Directive, Token, is_name, tokens_of

DEVICE_MEMORY = frozenset({"__device__", "__constant__", "__managed__"})
FROM_LIBCUDACXX = "<libcu++>"  # stands for the file of the names that are taken from there

_UNEVALUATED = frozenset({"sizeof", "decltype", "noexcept", "alignof", "requires", "typeid", "__alignof__"})
_ASKS_ABOUT_A_CLASS = re.compile(r"\w*(constructible|convertible|assignable|invocable|invoke_result|swappable)\w*")
_BUILT_IN = re.compile(r"(u?(char|short|int|long|longlong)|float|double)[1-4]|dim3|size_t|ptrdiff_t|initializer_list")
_FROM_HEADERS = re.compile(
    r"(__)?(half2?|nv_bfloat162?|nv_fp8\w+)|cub|thrust|cutlass|cute|cuda|cooperative_groups|nvcuda"
)
_CALLS_BACK = frozenset({"cub", "thrust", "cutlass", "cute", "cuda", "cooperative_groups"})  # by a name we do not see
_CALLED_UNSEEN = ("begin", "end", "get")  # by a range-based for, or a structured binding
_HOOKS_OF_THE_HOST = ("hash", "formatter", "default_delete")  # templates of std that no device code consults
_BEFORE_RESULT = (")", "]", "}", "const", "mutable", "noexcept", "&", "&&", "constexpr")  # and its "->"
_STARTS_LITERAL, _SUFFIX = frozenset("0123456789.\"'"), re.compile(r"_\w{1,64}$")


class Reduction:
    """The device code for some root names. `reached` has the names that live code mentions."""

    def __init__(self, unit: Unit, names: Names, functions: Functions, roots: Iterable[str], *, widely: bool) -> None:
        """`widely` is for a launcher in C++, whose entry points we do not know."""
        self.reached: set[str] = set()
        self.live: set[Declaration] = set()
        self.dropped_bodies: list[range] = []
        self._unit, self._names, self._functions = unit, names, functions
        self._opens_std = opens_std(unit.texts)
        self._waiting: dict[str, list[tuple[Declaration, set[str]]]] = defaultdict(list)  # with the names still needed
        self._new_names = [*roots, "jit_kernel_host"]
        self._unevaluated: set[str] = set()  # the words in operands of sizeof and the like
        self._hosts: list[Declaration] = []  # the live host functions that nothing has asked about
        self._declared: set[Declaration] = set()  # the host functions, and what is not live, that stay
        self._available: dict[str, bool] = {}  # whether all that has a name so far stays
        self._stand_ins: set[tuple[str, ...]] = set()
        self._find_live(widely)
        self._keep_the_rest(unit.walk())

    def is_host(self, function: Declaration) -> bool:
        return self._functions.is_for_host(function)

    def _find_live(self, widely: bool) -> None:
        names, declarations = self._names, list(self._unit.walk())
        for each in declarations:
            if widely and self._is_for_any_launcher(each):
                self._make_live(each)
            elif each.kind not in (Kind.NAMESPACE, Kind.DIRECTIVE, Kind.ASSERTION, Kind.INSTANTIATION):
                for needs in self._needs_of_library(each) if names.is_from_library(each) else self._needs(each):
                    self._make_live_after(each, needs)
        self._new_names += (name for name in _CALLED_UNSEEN if name not in names.of_libraries | names.of_std)
        self._spread()
        if self.reached & _CALLS_BACK:
            for each in declarations:
                takes_class = any(self._unit.texts[index] in names.classes for index in each.parameters)
                is_hook = takes_class or each.namespace.partition("::")[0] in _CALLS_BACK
                is_plain = not (each.is_kernel or each.owner or names.is_from_library(each))
                if each.kind is Kind.FUNCTION and is_hook and is_plain and not any(map(names.is_left_out, each.tokens)):
                    self._make_live(each)
            self._spread()
        while asked := list(filter(self._is_asked_about, self._hosts)):
            self._hosts = [each for each in self._hosts if each not in asked]
            for each in asked:
                self._declared.add(each)
                self._note(each.tokens if self._functions.needs_body(each) else each.head, is_unevaluated=True)
            self._spread()

    def _is_for_any_launcher(self, each: Declaration) -> bool:
        """Whether it is an explicit instance of a kernel, or a constant that names nothing of the host's."""
        if each.kind is Kind.INSTANTIATION:
            return "__global__" in self._unit.texts[each.start : each.end]
        is_constant = each.kind is Kind.VARIABLE and "constexpr" in each.words and not self._names.is_from_library(each)
        return is_constant and not any(map(self._names.is_left_out, each.tokens))

    def _needs(self, each: Declaration) -> list[set[str]]:
        """A declaration of the user's is live once all the names of any of these sets are reached."""
        texts, names = self._unit.texts, self._names
        if each.kind is Kind.USING_DIRECTIVE:
            path = [text for text in texts[each.start + 2 : each.end] if is_name(text)]
            is_missing = path and path[0] in HOST_NAMESPACES and path[-1] not in names.by_name
            return [] if is_missing else [set()]
        if each.owner in names.classes and each.kind is not Kind.ALIAS:  # a member, defined outside its class
            is_for_host = self._functions.is_for_host(each) and not self._functions.needs_body(each)
            return [] if is_for_host or self._is_host_variable(each) else [{each.owner}]
        if each.arguments is not None and each.kind is not Kind.ALIAS:  # a specialisation
            if self._has_left_out_class(each.arguments):
                return []
            home = each.owner or each.namespace.partition("::")[0]
            if each.name in names.by_name and each.name not in names.of_std:
                return [{each.name}]
            is_for_host = each.name in _HOOKS_OF_THE_HOST if home == "std" else home in HOST_NAMESPACES
            return [] if is_for_host or each.name in _HOOKS_OF_THE_HOST else [set()]
        is_nameless = each.name == "operator" or not each.names
        return [set()] if is_nameless else [{name} for name in each.names]

    def _needs_of_library(self, each: Declaration) -> list[set[str]]:
        """Is like `_needs`, but an overload or a specialisation also waits for its classes."""
        names = self._names
        if self._unit.tokens[each.start].place.file == FROM_LIBCUDACXX:  # costly, so not for a mere namesake
            return [{f"std::{each.name}"}] if each.kind is Kind.ALIAS else [{name} for name in each.names]
        if each.kind in (Kind.USING_DIRECTIVE, Kind.ALIAS) or each.owner in names.classes:
            return self._needs(each)
        if each.arguments is not None:
            if self._has_left_out_class(each.arguments):  # std::complex is not c10's
                return []
            is_known = each.name in names.by_name or "std" in (each.owner, each.namespace[:3])
            return [names.classes_in(each, each.arguments) | ({each.name} if is_known else set())]
        if each.name == "operator" and self._unit.texts[each.name_at + 1].startswith('""'):
            return [{"".join(self._unit.texts[each.name_at + 1 : each.parameters.start - 1])}]
        if each.kind is Kind.FUNCTION:
            return [names.classes_in(each, self._required_parameters(each)) | each.names - {"operator"}]
        return [{name} for name in each.names]

    def _has_left_out_class(self, arguments: range) -> bool:
        return any(map(self._names.left_out_class, self._unit.split(arguments)))

    def _required_parameters(self, function: Declaration) -> range:
        """Returns no more than those that have no default, since a call need not mention the classes of the others."""
        texts, part = self._unit.texts, function.parameters
        default = next((at for at in part if texts[at] == "="), None)
        if default is None:
            return part
        return range(part.start, max((at for at in range(part.start, default) if texts[at] == ","), default=part.start))

    def _make_live_after(self, declaration: Declaration, needs: set[str]) -> None:
        if not needs:
            self._make_live(declaration)
        for name in needs:
            self._waiting[name].append((declaration, needs))

    def _spread(self) -> None:
        while self._new_names:
            name = self._new_names.pop()
            self.reached.add(name)
            for declaration, needs in self._waiting.pop(name, ()):
                needs.discard(name)
                if not needs:
                    self._make_live(declaration)

    def _make_live(self, each: Declaration, is_member: bool = False) -> None:
        if each in self.live:
            return
        self.live.add(each)
        if self._functions.is_for_host(each):
            self._hosts.append(each)
        elif each.kind is Kind.CLASS and each.members:
            self._note(_outside_members(each))
            for member in each.members:
                self._make_live(member, is_member=True)
        elif is_member or not self._is_host_variable(each):
            self._note(each.tokens)

    def _note(self, part: Iterable[int], *, is_unevaluated: bool = False) -> None:
        texts, unevaluated_until = self._unit.texts, 0
        for index in part:
            text = texts[index]
            if text in _UNEVALUATED:
                end = self._unit.after(index + 1) if texts[index + 1] in ("(", "{") else index + 8
                if text == "requires" and texts[end : end + 1] == ["{"]:
                    end = self._unit.after(end)
                unevaluated_until = max(unevaluated_until, end)
            elif is_unevaluated or index < unevaluated_until or (texts[index - 3], texts[index - 1]) == ("&", "::"):
                self._unevaluated.add(text)
            is_member = texts[index - 1] == "." or (texts[index - 1] == "->" and texts[index - 2] not in _BEFORE_RESULT)
            if text not in self.reached and not is_member:
                self._new_names.append(text)
            if text[0] in _STARTS_LITERAL and (suffix := _SUFFIX.search(text)):
                self._new_names.append(f'""{suffix[0]}')
            if texts[index - 2 : index] == ["std", "::"] or (self._opens_std and texts[index + 1] == "<"):
                self._new_names.append(f"std::{text}")

    def _is_asked_about(self, function: Declaration) -> bool:
        """Device code cannot call a host function, but a trait or an unevaluated operand can find one."""
        if self._names.is_from_library(function) or function.owner:
            return False
        if any(name.endswith("stream") for name in self._functions.host_classes_of(function)):
            return False
        if self._spelling(function)[-1] in self._unevaluated:
            return True
        if function.name != "operator" and function.name not in self._names.classes:
            return False
        is_conversion = function.name != "operator" or is_name(self._spelling(function)[-1])
        # Before sm_80, torch's BFloat16 asks whether a number is trivially constructible. That concerns no class.
        asked = filter(_ASKS_ABOUT_A_CLASS.fullmatch, self.reached)
        has_asked = any("trivially_constructible" not in name or name in self._names.of_user for name in asked)
        return has_asked or (is_conversion and bool({"declval", "requires"} & self.reached))

    def _is_host_variable(self, each: Declaration) -> bool:
        is_on_device = each.words & DEVICE_MEMORY or "__shared__" in each.words or self._functions.default_device
        is_marked = is_on_device or any(map(DEVICE_MACRO.fullmatch, each.words))
        return each.kind is Kind.VARIABLE and bool(each.names) and not (is_marked or self._unit.is_constant(each))

    def _keep_the_rest(self, declarations: Iterable[Declaration]) -> None:
        """Decides in the source's order, since a declaration can only use earlier ones."""
        for each in declarations:
            if each.kind in (Kind.NAMESPACE, Kind.DIRECTIVE):
                continue
            stays = each in self.live and not self._is_host_variable(each)
            if each in self.live:
                stays = self._declare_host_functions(each, frozenset()) and stays
            elif not self._names.is_from_library(each) and self._may_stay(each) and self._is_available(each):
                self._declared.add(each)
                stays = True
            if stays or not self._names.is_from_library(each):
                for name in each.names:
                    self._available[name] = stays and self._available.get(name, True)

    def _declare_host_functions(self, each: Declaration, known: frozenset[str]) -> bool:
        """Keeps the declarations of those that NVRTC can take. Says whether `each` itself stays."""
        if self._functions.is_for_host(each):
            if self._is_available(each, known):
                self._declared.add(each)
            return each in self._declared
        known = known.union(each.names, self._own_names(each))
        for member in each.members:
            self._declare_host_functions(member, known)
        return True

    def _may_stay(self, each: Declaration) -> bool:
        """An instance would be compiled, and a variable would take memory or run an initialiser."""
        if each.kind is Kind.VARIABLE:
            is_plain = "constexpr" in each.words or "(" not in self._unit.texts[each.start : each.end]
            is_bare = self._unit.texts[each.start] not in ("[", "extern")  # so that an attribute can go before it
            return is_plain and is_bare and self._unit.is_constant(each) and not each.words & DEVICE_MEMORY
        is_defined_elsewhere = each.kind is Kind.FUNCTION and each.owner and not self._functions.needs_body(each)
        return each.kind is not Kind.INSTANTIATION and not is_defined_elsewhere

    def _own_names(self, each: Declaration) -> set[str]:
        template = {self._unit.texts[index] for index in each.template or () if self._names.is_declared_here(index)}
        return template.union(*(member.names for member in each.members))

    def _is_available(self, each: Declaration, known: frozenset[str] = frozenset()) -> bool:
        """Whether NVRTC surely has every name that stays of this declaration."""
        texts = self._unit.texts
        part: Iterable[int] = _outside_members(each) if each.members else each.tokens
        if each.kind is Kind.FUNCTION and not self._functions.needs_body(each):
            part = each.head
        is_new = each.arguments is None and not each.owner
        own = (name for name in each.names if is_new and self._available.get(name, True))
        known = known.union(own, self._own_names(each), (texts[at] for at in part if self._names.is_declared_here(at)))
        for index in part:
            name, is_qualified = texts[index], texts[index - 1] == "::"
            if isinstance(self._unit.tokens[index], Directive):
                return False
            if not is_name(name) or name in KEYWORDS or (is_new and index == each.name_at and not is_qualified):
                continue
            scope = texts[index - 2]
            is_qualified = is_qualified and (scope in (">", ">>", ")") or (is_name(scope) and scope not in KEYWORDS))
            if is_qualified and scope in HOST_NAMESPACES and name not in self._names.namespaces:
                is_there = self._available.get(name, False) and not self._names.is_left_out(index)
            elif not is_qualified and (name in known or _BUILT_IN.fullmatch(name)):
                is_there = True
            elif _FROM_HEADERS.fullmatch(name) and name not in self._available:
                is_there = name in self.reached
            elif name in self._names.namespaces:
                is_there = True
            elif name in self._available or name in self._names.by_name:
                is_there = self._available.get(name, False)
            else:  # a member's name, or an attribute's
                is_there = is_qualified or texts[index - 1] == "." or texts[index - 2 : index] == ["(", "("]
            if not is_there:
                return False
        return all(self._is_available(member, known) for member in each.members)

    def tokens(self, *, kernel_bodies: bool = True) -> Iterator[Token]:
        self._stand_ins.clear()
        return self._written(self._unit.declarations, "", kernel_bodies)

    def _written(self, declarations: list[Declaration], owner: str, kernel_bodies: bool = True) -> Iterator[Token]:
        """`owner` is the class that the declarations are members of."""
        tokens = self._unit.tokens
        for each in declarations:
            is_live = each in self.live
            is_whole = is_live and not self._functions.is_for_host(each)
            if each.kind is Kind.NAMESPACE:
                yield from tokens[each.start : each.body]
                yield from self._written(each.members, "", kernel_bodies)
                yield tokens[each.end - 1]
            elif each.kind is Kind.DIRECTIVE:
                yield tokens[each.start]
            elif not (is_whole or each in self._declared or (owner and not is_live)):
                yield from self._stand_in(each, owner)
                yield from self._dropping(each.tokens)
            elif each.kind is Kind.CLASS and each.members:
                yield from self._class(each)
            elif each.kind is Kind.FUNCTION and not is_whole and not self._functions.needs_body(each):
                yield from self._prototype(each, owner)
                yield from self._dropping(range(each.head.stop, each.end))
            elif each.is_kernel and each.body is not None and not kernel_bodies:
                yield from (*tokens[each.start : each.body + 1], tokens[each.end - 1])
            elif not owner and self._is_host_variable(each):  # so that a use fails, rather than find another
                stubs = "".join(f" namespace {name} {{}}" for name in sorted(each.names) if not each.owner)
                yield from tokens_of(stubs, tokens[each.start].place)
            elif each.kind is Kind.FUNCTION and self._functions.is_for_host(each):
                yield from (token for token in tokens[each.start : each.end] if token.text != "__host__")
            else:
                if each.kind is Kind.VARIABLE and not (is_live or owner) and each.template is None:
                    yield from tokens_of(" __attribute__((unused)) ", tokens[each.start].place)
                yield from tokens[each.start : each.end]

    def _dropping(self, part: range) -> Iterator[Token]:
        """Packing goes on past the code in which it is set."""
        self.dropped_bodies.append(part)
        return (token for token in self._unit.tokens[part.start : part.stop] if token.text.startswith("#pragma pack"))

    def _class(self, declaration: Declaration) -> Iterator[Token]:
        tokens, done = self._unit.tokens, declaration.start
        for member in declaration.members:
            yield from tokens[done : member.start]
            yield from self._written([member], declaration.name or "unnamed")
            done = member.end
        yield from tokens[done : declaration.end]

    def _prototype(self, function: Declaration, owner: str) -> list[Token]:
        unwanted = ("__host__", "__device__", "inline", "__forceinline__", *([] if owner else ["static"]))
        head = (self._unit.tokens[index] for index in function.head)
        kept = [token for token in head if token.text not in unwanted and not isinstance(token, Directive)]
        return [*kept, Token(";", "", self._unit.tokens[function.head.stop - 1].place)]

    def _spelling(self, each: Declaration) -> tuple[str, ...]:
        return tuple(self._unit.texts[each.name_at : each.name_at + 1 + (each.name == "operator")])

    def _stand_in(self, each: Declaration, owner: str) -> list[Token]:
        """Gives a function that no call can choose, in place of one that NVRTC cannot declare.

        Its name then hides others as before, a using-declaration still finds it, and a class keeps its layout.
        """
        if each.kind is not Kind.FUNCTION or each.owner or each.arguments is not None:
            return []
        place, unmatched = self._unit.tokens[each.start].place, f"jit_kernel_host<{each.start}>"
        if each.name == owner:
            return tokens_of(f" {owner}({unmatched});", place)
        if owner:
            return tokens_of(f" virtual void jit_kernel_host_{each.start}();" * ("virtual" in each.words), place)
        spelling = self._spelling(each)
        is_named = each.name in self.reached and each.name not in self._names.classes
        is_usual = each.name != "operator" or not (is_name(spelling[-1]) or spelling[-1].startswith('"'))
        if not (is_named and is_usual) or (*each.scope, *spelling) in self._stand_ins:
            return []
        self._stand_ins.add((*each.scope, *spelling))
        count = len(list(self._unit.split(each.parameters))) if each.name == "operator" else 1
        return tokens_of(f" void {' '.join(spelling)}({', '.join([unmatched] * count)});", place)


def _outside_members(declaration: Declaration) -> list[int]:
    first, last = declaration.members[0], declaration.members[-1]
    return [*range(declaration.start, first.start), *range(last.end, declaration.end)]
