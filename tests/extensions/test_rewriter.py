"""The rewriter alone: seeded properties, and damaged input."""

import contextlib
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jit_kernel.cuda_source.host_half import host_half
from jit_kernel.cuda_source.instances import expression_of, split_signature
from jit_kernel.cuda_source.tokens import NeedsNvcc

from .programs import PROGRAMS

# Each with the place of its name, and the size that it has as a parameter.
PARAMETERS = {
    "int @": 4,
    "unsigned long long @": 8,
    "const float* __restrict__ @": 8,
    "Box<char, 3> @": 3,
    "::Box<Box<short, (2 > 1)>, 5> const @": 10,
    "typename Box<char, 1>::Item @": 1,
    "struct Plain @": 12,
    "const Plain @": 12,
    "float @[][4]": 8,
    "float (*@)(int, int)": 8,
    "float (*@)[4]": 8,
    "decltype(1.0) @": 8,
}
CALLEES = ["k", "::k", "n::k", "(k)", "(*&k)", "t<Box<int, 2>>", "t<Box<int, (1 << 2)> >", "all[0]", "S::get()", "s.p"]
STATEMENTS = [
    "@;",
    "if (yes) @; else @;",
    "if (!yes) {} else @;",
    "do @; while (0);",
    "yes ? @ : @;",
    "@, @;",
    "return @;",
]
SUPPORT = """
#include <cstdio>
template <class T, int N> struct Box { using Item = T; T items[N]; };
struct Plain { int a, b, c; };
template <class T> struct jit_kernel_size { static constexpr unsigned long value = sizeof(T); };
int configured;
int __cudaPushCallConfiguration(int grid, int block) { configured = grid * block; return 0; }
void jit_kernel_launch(volatile unsigned long* stub, void** arguments) {
  for (int at = 0; arguments[at]; ++at) std::printf("%lu ", stub[at + 1]);
  std::printf("%d;", configured);
}
"""


def marked(text):
    return re.sub(r"__(global|device|host|constant|managed|shared)__", r"jit_kernel_\1", text)


def output_of(text, folder):
    (folder / "half.cc").write_text(SUPPORT + host_half(marked(text)).text)
    subprocess.run(["c++", "-std=c++20", "half.cc", "-o", "half"], cwd=folder, check=True)
    return subprocess.check_output([folder / "half"], text=True)


@settings(max_examples=4)
@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from(list(PARAMETERS)), st.booleans()), max_size=5), min_size=20, max_size=20
    )
)
def test_a_stub_passes_each_parameter_whether_or_not_it_has_a_name(tmp_path, kernels):
    text, calls, wanted = "", "", ""
    for number, parameters in enumerate(kernels):
        listed = ", ".join(form.replace("@", f"p{at}" * is_named) for at, (form, is_named) in enumerate(parameters))
        text += f"__global__ void k{number}({listed}) {{ not C++ '}}' \"{{\" }}\n"
        calls += f"k{number}<<<{number}, 2>>>({', '.join(['{}'] * len(parameters))});"
        wanted += "".join(f"{PARAMETERS[form]} " for form, _ in parameters) + f"{2 * number};"
    assert output_of(f"{text}int main() {{ {calls} }}", tmp_path) == wanted


def test_any_callee_in_any_statement(tmp_path):
    text = """__global__ void k(int) {} namespace n { using ::k; } template <class T> __global__ void t(int) {}
        struct S { void (*p)(int) = k; static auto get() { return k; } } s; void (*all[])(int) = {k};
        bool yes = true;"""
    launches = [form.replace("@", f"{callee}<<<6 >> 1, 2>>>(1)") for form in STATEMENTS for callee in CALLEES]
    text += "int main() {" + "".join(f"[] {{ {each} }}();" for each in launches) + "}"
    assert output_of(text, tmp_path) == "4 6;" * (len(launches) + len(CALLEES))


@pytest.mark.parametrize(
    "text",
    [
        'auto a = "<<<", b = R"x(" jit_kernel_global { )x"; char c = \'"\'; int n = 1\'0;',
        "template <class T> struct B { friend int operator<<<T>(B, T); };",
        "__attribute__((__noinline__, cold)) void f();",
        "[[__gnu__::__noinline__]] void f();",
    ],
)
def test_what_is_not_cuda_stays_as_it_is(text):
    assert host_half(text).text == text


@settings(max_examples=300)
@given(st.data())
def test_damaged_text_is_refused_or_keeps_its_lines(data):
    text = marked(data.draw(st.sampled_from([each.files[0] for each in PROGRAMS.values()])))
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(0, len(text)))
        noise = data.draw(st.sampled_from(["", "<<<", ">>>(", *"(){}[];,<>=", " jit_kernel_global ", " operator "]))
        text = text[:at] + noise + text[at + data.draw(st.integers(0, 9)) :]
    with contextlib.suppress(NeedsNvcc):
        assert host_half(text).text.count("\n") == text.count("\n")


@pytest.mark.parametrize(
    ("signature", "expression"),
    [
        ("plain", "plain"),
        ("(anonymous namespace)::k(void (*)(int))", "k"),
        ("std::enable_if<(2)>(1), void>::type n::k<(E)1, unsigned int>(float*)", "n::k<(E)1, unsigned int>"),
        ("void k<&(float f<float>(float const&)), 2>()", "k<&f<float>, 2>"),
    ],
)
def test_the_expression_of_a_signature(signature, expression):
    assert expression_of(split_signature(signature)[0]) == expression
