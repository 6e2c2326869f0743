"""Prints, as JSON, what a program can rely on. surface.json is its output at the latest release, 31dd74d."""

import argparse
import contextlib
import inspect
import io
import json
import re
from unittest import mock

import jit_kernel as jk
from jit_kernel import cli, settings, testing


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found]


def callables():
    named = {name: getattr(jk, name) for name in jk.__all__ if name != "reference"}
    named |= {f"reference.{name}": getattr(jk.reference, name) for name in jk.reference.__all__}
    named |= {f"testing.{name}": getattr(testing, name) for name in ("emulate", "bench")}
    for owner in (jk.Kernel, jk.Module, jk.RopeConfig):
        members = inspect.getmembers(owner, callable)
        named |= {f"{owner.__name__}.{name}": member for name, member in members if not name.startswith("_")}
    return {name: [each for each in parameters(value) if each[0][0] != "_"] for name, value in named.items()}


def flags():
    def walk(parser, words):
        yield from (f"{words} {flag}" for action in parser._actions for flag in action.option_strings or [action.dest])
        for action in (action for action in parser._actions if isinstance(action, argparse._SubParsersAction)):
            for name, command in action.choices.items():
                yield from walk(command, f"{words} {name}")

    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            cli.main([])
        return sorted(walk(parse.call_args.args[0], "jit-kernel"))


def surface():
    return {
        "callables": callables(),
        "flags": flags(),
        "settings": sorted(set(re.findall(r'"([A-Z][A-Z_]{2,})"', inspect.getsource(settings))) - {"LC_ALL"}),
    }


if __name__ == "__main__":
    found = surface()
    rows = lambda values: ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())  # noqa: E731
    print(
        ",\n".join(
            f' "{part}": ' + (f"{{\n{rows(values)}\n }}" if isinstance(values, dict) else json.dumps(values, indent=2))
            for part, values in found.items()
        ).join(["{\n", "\n}"])
    )
