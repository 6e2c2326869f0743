"""Writes docs/reference.md from the docstrings: `python -m tools.reference`. A test checks that the page is current."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jit_kernel as jk
from jit_kernel import cpp_extension, testing

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
_START = "# Reference\n\n`python -m tools.reference` writes this page from the docstrings.\n"


def _signature(function: Any) -> str:
    """Annotations are left out, since they print differently in each version of Python."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def _markdown(docstring: str) -> Iterator[str]:
    for part in re.split(r"\n\n(?=\S)", docstring):
        heading, _, rest = part.partition("\n")
        body = textwrap.dedent(rest)
        if heading == "Example:":
            yield f"```pycon\n{body}\n```"
        elif heading in ("Args:", "Attributes:"):
            items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body))
            yield "\n".join(f"- `{names}`: {text}" for names, _, text in items)
        else:
            yield part


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """Yields the public methods and properties that it has from this package."""
    for name, member in inspect.getmembers(kind):
        function = member.fget if isinstance(member, property) else getattr(member, "func", member)
        is_ours = inspect.isroutine(function) and str(getattr(function, "__module__", "")).startswith("jit_kernel")
        if is_ours and not name.startswith("_") and inspect.getdoc(function):
            yield name + (_signature(member) if callable(member) else ""), function


def _section(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if name == "BuildExtension":  # the rest is torch's
        yield from _markdown(inspect.cleandoc(value.__doc__))
        return
    if callable(value) and not is_error and name != "kernel_device":
        yield f"```text\n{textwrap.fill(name + _signature(value), 116, subsequent_indent='    ')}\n```"
    yield from _markdown(inspect.cleandoc(value.__doc__))
    for title, member in _members(value) if inspect.isclass(value) else ():
        yield f"**`{name}.{title}`**"
        yield from _markdown(inspect.cleandoc(inspect.getdoc(member)))


def page() -> str:
    parts = [_START.rstrip()]
    for module in (jk, cpp_extension, testing):
        parts.append(f"## `{module.__name__}`")
        for name in sorted(module.__all__, key=str.lower):
            parts += _section(name, getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
