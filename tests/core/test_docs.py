"""The manual's examples run, its links lead somewhere, and it covers the public surface."""

import doctest
import inspect
import re

import pytest
import torch

import jit_kernel as jk
from jit_kernel import cli, testing
from tools import reference

from ..conftest import ROOT
from .support import python

PAGES = {
    page.name: page
    for page in [
        ROOT / "README.md",
        ROOT / "CONTRIBUTING.md",
        ROOT / "CHANGELOG.md",
        *sorted((ROOT / "docs").glob("*.md")),
    ]
}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for name, page in PAGES.items()}


@pytest.mark.parametrize("name", [name for name in PAGES if EXAMPLES[name]])
def test_examples_run(name, real_device, request):
    if "HuggingFaceTB" in PAGES[name].read_text():
        request.getfixturevalue("smol")
    elif "transformers import" in PAGES[name].read_text():
        pytest.importorskip("transformers", reason="needs transformers")
    code = "import sys\nfor example in sys.argv[1:]: exec(example, {})\nprint('done')"
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if real_device == "cpu" else {}
    assert python(code, *EXAMPLES[name], **hidden).endswith("done")


COMMANDS = {
    name: re.findall(r"^(?:RUN \S* ?\S*?)?jit-kernel (\w+ --?\w.*|inspect .*)$", page.read_text(), re.MULTILINE)
    for name, page in PAGES.items()
}


@pytest.mark.parametrize("name", [name for name in PAGES if COMMANDS[name]])
def test_commands_run(name, cache, tmp_path, monkeypatch):
    """In a page's order, with the record of one small kernel in place of a server's."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with monkeypatch.context() as patch:
        patch.setenv("JIT_KERNEL_RECORD", str(tmp_path / "kernels.jsonl"))
        jk.Kernel("idle", source="__global__ void idle() {}").load(arch=90)
    for command in COMMANDS[name]:
        words = re.sub(r"\S*kernels.jsonl", "kernels.jsonl", command).split()
        if "--import" in words:  # its custom op can be registered only once in a process
            assert python("import sys, jit_kernel.cli; sys.exit(jit_kernel.cli.main())", *words)
        else:
            assert cli.main(words) == 0, command


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[name].read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = PAGES[name].parent / (file or name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (file, anchor)


def test_every_public_name_and_setting_is_documented():
    """An op or a probe must be on the page of the ops, and each name must be a whole word in code."""

    def code_words(pages):
        pieces = re.findall(r"```.*?```|`.*?`", "".join(page.read_text() for page in pages), re.DOTALL)
        return set(re.findall(r"\w+", " ".join(pieces)))

    manual = code_words(page for name, page in PAGES.items() if name != "reference.md")
    of_ops = code_words([PAGES["ops.md"]])
    variables = re.findall(r'"((?:JIT_KERNEL|NVCC)_\w+)"', (ROOT / "jit_kernel" / "settings.py").read_text())
    names = [name.removeprefix("can_use_") for name in (*jk.__all__, *testing.__all__, *variables)]
    assert [name for name in names if name not in (of_ops if name in jk.reference.__all__ else manual)] == []


PUBLIC = {name: getattr(module, name) for module in (jk, testing) for name in module.__all__}
PUBLIC = {name: each for name, each in PUBLIC.items() if name not in ("reference", "kernel_device")}


@pytest.mark.parametrize("name", [name for name in PUBLIC if not name.endswith(("Error", "Fault"))])
def test_a_docstring_has_the_parameters_and_an_example(name):
    text = inspect.getdoc(PUBLIC[name])
    examples = doctest.DocTestParser().get_examples(text)
    assert examples and all(compile(each.source, name, "exec") for each in examples)
    if name not in ("RopeConfig", "fused_qk_norm_rope_out"):  # made by its class methods; like its sibling
        described = re.findall(r"\w+", " ".join(re.findall(r"(?m)^    ([\w, ]+):", text)))
        assert [each for each in inspect.signature(PUBLIC[name]).parameters if each not in described] == []
    if name.removeprefix("can_use_") in jk.reference.__all__:
        exec("".join(each.source for each in examples), {"jk": jk, "torch": torch, "device": "cpu"})
    if name.startswith("can_use_"):
        assert inspect.signature(PUBLIC[name]).return_annotation is bool


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `python -m tools.reference`"


def test_troubleshooting_quotes_real_messages():
    files = [*(ROOT / "jit_kernel").rglob("*.py"), *(ROOT / "include").rglob("*.cc")]
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(file.read_text() for file in files))
    quoted = re.findall(r"(?m)^\| `([^`]+)`", PAGES["troubleshooting.md"].read_text())
    assert len(quoted) > 20 and [each for each in quoted if each not in source] == []
