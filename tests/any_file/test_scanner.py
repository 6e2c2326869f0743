"""The scanner, against a real preprocessor and on damaged sources."""

import contextlib
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jit_kernel.cuda_source import sources, tokens
from jit_kernel.cuda_source.preprocess import Preprocessor, PreprocessorOptions
from jit_kernel.cuda_source.tokens import NeedsNvcc
from jit_kernel.specs.spec import INCLUDE_DIR, CubinSpec, EntryName, SourceCode

from .test_module import EXTENSION

WORDS = st.sampled_from(["A", "B", "F", "G", "x", "y", "1", "+", ",", '"a\\"b"'])
TERMS = st.recursive(
    WORDS,
    lambda inner: (
        st.builds("{}({}, {})".format, st.sampled_from("FG"), inner, inner) | st.builds("{} {}".format, inner, inner)
    ),
    max_leaves=5,
)
BODIES = st.lists(TERMS | st.sampled_from(["#x", "q##x", "x##y", "__VA_ARGS__", "__VA_OPT__(z)"]), max_size=3).map(
    " ".join
)
NUMBERS = st.sampled_from(["0", "1", "2u", "-3", "010", "0x7fffffffffffffff", "'a'", "UNSET", "defined(ONE)", "ONE"])
SIGNS = st.sampled_from(["+", "-", "*", "<", ">=", "==", "&", "|", "^", "&&", "||"])
CONDITIONS = st.recursive(
    NUMBERS,
    lambda inner: (
        st.builds("{} {} {}".format, inner, SIGNS, inner)
        | st.builds("({} ? {} : {})".format, inner, inner, inner)
        | st.builds("{}({})".format, st.sampled_from("!~-"), inner)
        | st.builds("({}) {}".format, inner, st.sampled_from(["/ 2", "% 3", ">> 1"]))
    ),
    max_leaves=6,
)


def texts(text):
    return [token.text for line in tokens.lines_of(text, "file") for token in line]


def ours(text):
    (preprocessor := Preprocessor(PreprocessorOptions((), str(INCLUDE_DIR), (13, 0)))).run(text, "file")
    return texts(tokens.spelled(preprocessor.output))


def theirs(text):
    """None if it is refused."""
    done = subprocess.run(
        [shutil.which("c++"), "-E", "-P", "-w", "-std=c++20", "-xc++", "-"], input=text, capture_output=True, text=True
    )
    return None if done.returncode else texts(done.stdout)


def program(text):
    return sources.read(CubinSpec(("m",), "90", SourceCode(texts=(text,))), (13, 0))


@settings(max_examples=120)
@given(TERMS, TERMS, BODIES, BODIES, TERMS)
def test_macros_expand_as_a_compilers_do(a, b, f, g, use):
    text = f"#define A {a}\n#define B {b}\n#define F(x, y, ...) {f}\n#define G(x, y, ...) {g}\n{use} F({use}, B)\n"
    if (wanted := theirs(text)) is not None:
        assert [word.replace(" ", "") for word in ours(text)] == [word.replace(" ", "") for word in wanted]


@given(st.lists(CONDITIONS, min_size=8, max_size=8))
def test_conditions_hold_as_a_compilers_do(conditions):
    text = "#define ONE 1\n" + "".join(f"#if {each}\nyes\n#else\nno\n#endif\n" for each in conditions)
    assert ours(text) == theirs(text)


@given(
    st.lists(
        st.sampled_from(
            ["a", "1e", "+", "-", ">", "=", ".", "2", ":", "<", '"s"', "u8", "/", "*", "\n", "\\\n", "/*\n*/"]
        )
    )
)
def test_tokens_are_written_back_as_they_were_read_and_on_their_lines(pieces):
    read = [token for line in tokens.lines_of(" ".join(pieces), "file") for token in line]
    assert texts(tokens.spelled(tokens.Token(each.text, "", each.place) for each in read)) == [
        each.text for each in read
    ]
    marked = [tokens.Token("__LINE__", " ", each.place) for each in read]
    assert theirs(tokens.render(marked)) == [str(each.place.line) for each in read]


@given(st.lists(st.sets(st.integers(0, 7), max_size=2), min_size=8, max_size=8))
def test_every_declaration_stays_and_exactly_the_reached_ones_keep_their_bodies(callees):
    functions = (
        f"__device__ void f{at}() {{ {''.join(f'f{each}();' for each in some)} }}\n" for at, some in enumerate(callees)
    )
    read = program("".join(functions) + "__global__ void k() { f0(); }")
    reached = {0}
    for _ in callees:
        reached = reached.union(*(callees[each] for each in reached))
    code = read.device_code(read.tail([EntryName("k")])).text
    assert {at for at in range(8) if f"void f{at}() {{" in code} == reached
    assert {at for at in range(8) if f"void f{at}();" in code} == set(range(8)) - reached


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.integers(0, 1200), st.integers(0, 30), st.text("{}()<>;,#\\\"'/*:= \nT", max_size=3)), max_size=4
    )
)
def test_a_damaged_source_is_read_or_doubted(edits):
    text = EXTENSION[EXTENSION.index("#define") :]
    for at, dropped, inserted in edits:
        text = text[:at] + inserted + text[at + dropped :]
    code = None
    with contextlib.suppress(NeedsNvcc):
        read = program(text)
        code = read.device_code(read.tail([EntryName("ops::add_kernel", ("float32*", "int") * 2)], whole=True)).text
    assert edits or "void plain" in code


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("namespace a {" * 200 + "}" * 200, "nested over 100"),
        ("#if " + "(" * 200 + "1" + ")" * 200 + "\n#endif", "nested"),
        ("#define F(x) x\n" + "F(" * 200 + ")" * 200, "nested"),
        ("#define A0 x x\n" + "".join(f"#define A{n + 1} A{n} A{n}\n" for n in range(40)) + "A40", "a million tokens"),
        (" " * (17 << 20), "larger than 16 MiB"),
        ("/* open", "no end"),
        ("#if 1\n", "no #endif"),
    ],
    ids=lambda value: value[:20],
)
def test_limits(text, words):
    with pytest.raises(NeedsNvcc, match=words):
        program(text)


def test_files_that_include_themselves_or_are_not_utf8(tmp_path):
    (tmp_path / "self.h").write_text('#include "self.h"\n' * 2)
    (tmp_path / "wide.h").write_text("int x;", encoding="utf-16")
    for name, words in (("self.h", "includes are nested"), ("wide.h", "not UTF-16")):
        with pytest.raises(NeedsNvcc, match=words):
            program(f'#include "{tmp_path / name}"')


def test_parameter_names():
    text = """template <class T> __global__ void __launch_bounds__(2, 1)
        f(Pair<T, 2> p, const T*x, float y[3], unsigned int, at::Half, std::size_t __restrict__ n = 1) {}"""
    assert program(text).candidates("f<int>").parameter_names() == [["p", "x", "y", "", "", "n"]]
