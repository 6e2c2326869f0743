"""The pieces of which programs are made. In their text, `@` starts a name that is made unique, and `$a` is a number."""

import random
from collections.abc import Callable
from typing import NamedTuple


class Fragment(NamedTuple):
    declarations: str
    value: str  # an expression for the kernel that reads
    statements: str = ""  # ahead of that expression
    writes: str = ""  # statements for another kernel, which runs first
    is_global: bool = False  # whether it must stay outside any namespace


NUMBERS = ["int", "long", "short", "unsigned", "float", "double", "char", "long long", "int64_t", "uint_fast16_t"]
OF_THE_HOST = ["std::string", "const std::string&", "std::vector<int>", "FILE*", "std::optional<int>", "time_t"]
OF_THE_HOST += ["std::function<int()>", "std::ostream&", "off_t", "std::streamsize"]
FRAGMENTS: list[Callable[[random.Random], Fragment]] = []
fragment = FRAGMENTS.append


def _on_device(rng: random.Random) -> str:
    return rng.choice(
        ["__device__", "__host__ __device__", "static __device__", "inline __device__", "constexpr __device__"]
    )


def _shuffled(rng: random.Random, *lines: str) -> str:
    return "\n".join(rng.sample(lines, len(lines)))


@fragment
def overloads(rng: random.Random) -> Fragment:
    kinds = rng.sample(["int", "long", "float", "double", "char", "unsigned"], 3)
    lines = [f"{_on_device(rng)} int @f({kind}) {{ return {at + 1}; }}" for at, kind in enumerate(kinds)]
    lines.append(f"template <class T> {_on_device(rng)} int @f(T) {{ return 9; }}")
    lines.append(f"int @f({rng.choice(OF_THE_HOST[:5])}) {{ return 8; }}")
    return Fragment(_shuffled(rng, *lines), f"@f(({rng.choice(NUMBERS)})1)")


@fragment
def a_host_overload_in_an_unevaluated_operand(rng: random.Random) -> Fragment:
    host = f"char (&@f({rng.choice(NUMBERS[:4] + OF_THE_HOST)}))[3];"
    host = rng.choice([host, f"struct @R {{ char c[3]; }}; @R @f({rng.choice(NUMBERS[:4] + OF_THE_HOST)});"])
    argument = rng.choice(["1", "2L", '"text"', "nullptr", "0"])
    declarations = _shuffled(rng, host, "__device__ double @f(...);")
    return rng.choice(
        [
            Fragment(declarations, f"sizeof(@f({argument}))"),
            Fragment(f"{declarations}\nusing @T = decltype(@f({argument}));", "sizeof(@T)"),
            Fragment(f"{declarations}\ninline auto @g() {{ return sizeof(@f({argument})); }}", "sizeof(@g())"),
            Fragment(f"{declarations}\ntemplate <class T> constexpr int @n = sizeof(@f(T{{}}));", "@n<int>"),
        ]
    )


@fragment
def argument_dependent_lookup(rng: random.Random) -> Fragment:
    found = rng.choice(
        [
            "struct @S { friend __device__ int @f(@S) { return $a; } };",
            "struct @S {}; __device__ int @f(@S) { return $a; }",
            "struct @B {}; struct @S : @B {}; __device__ int @f(const @B&) { return $a; }",
            "struct @S {}; struct @W { __device__ @W(@S) {} }; __device__ int @f(@W) { return $a; }",
            "enum @S {}; inline namespace @v { __device__ int @f(@S) { return $a; } }",
        ]
    )
    caller = "__device__ int @f(...) { return 1; } template <class T> __device__ int @call(T x) { return @f(x); }"
    return Fragment(_shuffled(rng, f"namespace @n {{ {found} }}", caller), "@call(@n::@S{})")


@fragment
def an_operator_through_a_conversion(rng: random.Random) -> Fragment:
    sign, member = (
        rng.choice("+-*&|^"),
        rng.choice(["", "", "int x;", "std::string* unused;", "void show(std::ostream&);"]),
    )
    parameter = rng.choice(["@By", "const @By&", "@Alias", "@Box<int>"])
    return Fragment(
        f"""struct @Q {{ int raw; __device__ operator int() const {{ return raw; }} }};
        struct @By {{ {member} __device__ @By(@Q) {{}} }}; typedef @By @Alias;
        template <class T> struct @Box {{ __device__ @Box(@Q) {{}} }};
        {rng.choice(["__device__", "__host__ __device__"])} int operator{sign}(@Q, {parameter}) {{ return $a; }}""",
        f"@Q{{2}} {sign} @Q{{3}}",
    )


@fragment
def other_unseen_calls(rng: random.Random) -> Fragment:
    return rng.choice(
        [
            Fragment("struct @S {}; __device__ int operator,(@S, int) { return $a; }", "(@S{}, 1)"),
            Fragment("struct @S {}; __device__ long operator&(const @S&) { return $a; }", "(long)&s", "@S s;"),
            Fragment('__device__ int operator""_k@(unsigned long long x) { return x * $a; }', "2_k@", is_global=True),
            Fragment(
                "struct @S { int v[3]; }; __device__ int* begin(@S& s) { return s.v + 1; }\n"
                "__device__ int* end(@S& s) { return s.v + 3; }",
                "sum",
                "@S s{{1, $a, $b}}; int sum = 0; for (int v : s) sum += v;",
            ),
            Fragment(
                "struct @S { int* p; __device__ ~@S(); }; __device__ @S::~@S() { *p = $a; }",
                "v",
                "int v = 0; { @S s{&v}; }",
            ),
            Fragment(
                "template <class T> struct @S { T v; __device__ @S(T v) : v(v) {} }; @S(int) -> @S<long>;",
                "sizeof(@S(1))",
            ),
            Fragment(
                "struct @S { int a; }; __device__ bool operator==(@S x, int y) { return x.a == y + 1; }",
                "$a * (1 == @S{2})",
            ),
            Fragment("__device__ int @f(int = $a); __device__ int @f(int x) { return x; }", "@f()"),
            Fragment("__device__ int @f(int); int @f(int x) { return x + $a; }", "@f(1)"),
        ]
    )


@fragment
def specialisations(rng: random.Random) -> Fragment:
    special = rng.choice([*NUMBERS, "std::size_t", "std::string", "off_t", "@A", "@H", "decltype(1L)", "std::intmax_t"])
    asked, start = rng.choice([*NUMBERS, "unsigned long"]), "using @A = long; struct @H { std::string name; };\n"
    return rng.choice(
        [
            Fragment(
                f"{start}template <class> struct @N {{ enum {{ v = 1 }}; }};\n"
                f"template <> struct @N<{special}> {{ enum {{ v = $a }}; }};",
                f"@N<{asked}>::v",
            ),
            Fragment(
                f"{start}template <class> constexpr int @v = 1; template <> constexpr int @v<{special}> = $a;",
                f"@v<{asked}>",
            ),
            Fragment(
                f"{start}template <class> __device__ int @f() {{ return 1; }}\n"
                f"template <> __device__ int @f<{special}>() {{ return $a; }}",
                f"@f<{asked}>()",
            ),
            Fragment(
                f"{start}template <class T> struct @S {{ static __device__ int f() {{ return 1; }} }};\n"
                f"template <> __device__ int @S<{special}>::f() {{ return $a; }}",
                f"@S<{asked}>::f()",
            ),
            Fragment(
                f"{start}template <class T, class = void> struct @N {{ enum {{ v = 1 }}; }};\n"
                f"template <class T> struct @N<T, std::enable_if_t<std::is_same_v<T, {special}>>> "
                f"{{ enum {{ v = $a }}; }};",
                f"@N<{asked}>::v",
            ),
        ]
    )


@fragment
def a_structured_binding(rng: random.Random) -> Fragment:
    size = "struct {}tuple_size<@R> {{ static constexpr size_t value = 2; }};"
    element = "struct {}tuple_element<I, @R> {{ using type = int; }};"
    hooks = rng.choice(
        [
            "template <> {size} template <size_t I> {element}",
            "namespace std {{ template <> {size} template <size_t I> {element} }}",
        ]
    )
    prefix = "" if hooks.startswith("namespace") else "std::"
    hooks = hooks.format(size=size.format(prefix), element=element.format(prefix))
    getter = "struct @R { int hi, lo; template <int I> __device__ int get() const { return I ? hi : lo; } };"
    return Fragment(f"{getter}\n{hooks}", "first * 100 + second", "auto [first, second] = @R{$a, $b};", is_global=True)


@fragment
def traits_of_a_class(rng: random.Random) -> Fragment:
    kind = rng.choice(NUMBERS[:3] + OF_THE_HOST)
    member = rng.choice(
        [
            f"int run({kind}) {{ return 1; }}",
            f"@S({kind}) {{}}",
            f"virtual void show({kind}) {{}}",
            f"int operator()({kind}) const;",
            f"@S& operator=({kind});",
            f"static int run({kind});",
            "~@S() {}",
            "operator std::string() const;",
            "operator int() const { return std::string().size(); }",
            f"using type = {kind};",
            f"private: void hidden({kind});",
        ]
    )
    concepts = {
        "requires(T x) { x.run(1); }": "@C<@S>",
        "requires(T x) { x(1); }": "@C<@S>",
        "requires(T x) { x = 1; }": "@C<@S>",
        "requires { T(1L); }": "@C<@S>",
        "requires { typename T::type; }": "@C<@S>",
        "requires(T x) { x + 1; }": "@C<@S>",
        "true": rng.choice(
            [
                "sizeof(@S)",
                "sizeof(@D)",
                "std::is_trivially_copyable_v<@S>",
                "__is_polymorphic(@S)",
                "__is_pod(@S)",
                "std::is_convertible_v<int, @S>",
                "std::is_invocable_v<@S, int>",
                "__is_constructible(@S, int)",
            ]
        ),
    }
    test, value = rng.choice([*concepts.items(), ("true", concepts["true"])])
    declarations = f"struct @S {{ int a; char b; {member} }}; struct @D : @S {{ char c; }};"
    return Fragment(f"{declarations}\ntemplate <class T> concept @C = {test};", value)


@fragment
def pragmas(rng: random.Random) -> Fragment:
    start = rng.choice(
        [
            "#pragma pack(push, {})",
            '_Pragma("pack(push, {})")',
            "#define @DO(x) _Pragma(#x)\n@DO(pack(push, {}))",
            "inline void @f(std::string) {{\n#pragma pack(push, {})\n}}",
        ]
    ).format(rng.choice([1, 2, 4]))
    push, pop = (
        rng.choice([f'#pragma {word}_macro("@N")', f'_Pragma("{word}_macro(\\"@N\\")")']) for word in ("push", "pop")
    )
    return rng.choice(
        [
            Fragment(f"{start}\nstruct @S {{ char c; double d; }};\n#pragma pack(pop)", "sizeof(@S)"),
            Fragment(f"#define @N $a\n{push}\n#undef @N\n#define @N $b\n{pop}\nconstexpr int @v = @N;", "@v"),
        ]
    )


@fragment
def a_name_that_hides_another(rng: random.Random) -> Fragment:
    inner = rng.choice(
        [
            "enum class @E { @y, @x }; using enum @E;",
            "enum { @y = $a, @x };",
            "typedef enum { @y = $a < 2, @x } @E;",
            "constexpr int @x($a);",
            "constexpr int @x{$a};",
            "constexpr int @y = 1, @x = $a;",
            "constexpr int (@x) = $a;",
            "[[maybe_unused]] static const int @x = $a;",
            "namespace @m { constexpr int @x = $a; } using @m::@x;",
            "inline namespace @m { constexpr int @x = $a; }",
            "namespace { constexpr int @x = $a; }",
            'extern "C++" { constexpr int @x = $a; }',
            "constexpr struct { constexpr __device__ operator int() const { return $a; } } @x{};",
            "__device__ int @x = $a;",
            "const int __attribute__((unused)) @x = $a;",
        ]
    )
    inside = "constexpr int @x = 1000;\nnamespace @n { %s __device__ int @f() { return int(decltype(@x)(@x)); } }"
    return Fragment(inside % inner, "@n::@f()")


@fragment
def a_shared_variable(rng: random.Random) -> Fragment:
    declarations, place = rng.choice(
        [
            (f"{rng.choice(['', 'static '])}__device__ int @g{rng.choice(['', '(0)', '{}', ' = 1'])};", "@g"),
            ("constexpr int @k = 1; __device__ int @g(@k);", "@g"),
            ("namespace { __device__ int @g[3]; }", "@g[1]"),
            ("template <class T> struct @P { T* p; int n; }; __device__ @P<const float> @g;", "@g.n"),
            ("template <class T> __device__ T @g;", "@g<int>"),
            ("__device__ int& @g() { static int n; return n; }", "@g()"),
            ("struct @S { static __device__ int& g() { static int n[2]; return n[1]; } };", "@S::g()"),
            ("__device__ int @h; __device__ int* const @g = &@h;", "*@g"),
            ("struct @M { mutable int n; }; __device__ const @M @g{};", "@g.n"),
            ("__device__ const int @c = 1; __device__ struct { int n; } @g;", "@g.n"),
            ("__managed__ int @g;", "@g"),
            ("#define @STATE __device__ volatile int\n@STATE @g;", "@g"),
            ("__device__ int @h; __device__ __noinline__ int* @g() { return &@h; }", "*@g()"),
        ]
    )
    return Fragment(declarations, place, writes=f"{place} = $a;")


@fragment
def macros_of_the_host(rng: random.Random) -> Fragment:
    names = [
        "__GNUC__",
        "__GNUC_MINOR__",
        "__GLIBC__",
        "_OPENMP",
        "__OPTIMIZE__",
        "__cpp_concepts",
        "_REENTRANT",
        "BUFSIZ",
    ]
    names += ["__SIZEOF_LONG_DOUBLE__", "__PIC__", "_GLIBCXX_RELEASE", "PATH_MAX", "__CUDACC_RTC__", "__clang__", "EOF"]
    names += ["__cplusplus", "_WIN32", "__CUDACC_VER_MAJOR__", "__STDC_HOSTED__", "INT_FAST32_MAX", "@UNSET", "NULL_"]
    name = rng.choice(names)
    test = rng.choice(
        [f"#ifdef {name}", f"#if defined({name}) && {name} > {rng.choice([1, 11, 12])}", f"#if {name} % 2"]
    )
    return Fragment(f"{test}\nconstexpr int @v = $a;\n#else\nconstexpr int @v = 1000;\n#endif", "@v")


@fragment
def the_standard_library(rng: random.Random) -> Fragment:
    a, b = (f"({rng.choice(NUMBERS)}){rng.randint(1, 5)}" for _ in range(2))
    std, kind = (
        rng.choice(["", "std::"]),
        f"{rng.choice(['', 'u'])}int{rng.choice(['_fast16', '_fast32', '_least64', 'max'])}_t",
    )
    values = [f"sizeof({std}{name}({a}))" for name in ("sqrt", "floor", "isnan", "exp", "fabs")]
    values += [f"sizeof({std}{name}({a}, {b}))" for name in ("pow", "fmin", "atan2", "copysign")]
    values += [f"sizeof({std}{kind})", f"std::is_same_v<{kind}, long>", f"std::numeric_limits<{kind}>::digits"]
    return Fragment("", rng.choice(values))


HOST_CODE = [
    "static std::vector<int> @table{1, 2}; int @count = @table.size();",
    "struct @Host { std::string name; @Host() { puts(name.c_str()); } }; @Host @instance;",
    "struct @P { int x; }; std::ostream& operator<<(std::ostream& out, const @P& p) { return out << p.x; }",
    "template <class... A> auto @log(A... a) { return (std::cout << ... << a).good(); }",
    "using @Text = std::string; typedef FILE* @File; void @write(@File, @Text);",
    "const int @seed = rand(); extern int @elsewhere;",
    "enum class @Mode : std::uint8_t { a }; static_assert(sizeof(@Mode) == 1); static_assert(sizeof(std::string) > 1);",
    "template <class T> __global__ void @other(T* x) { *x = 1; } template __global__ void @other(int*);",
    "constexpr int @twice(int x) { return 2 * x; } constexpr int @four = @twice(2); struct @Row { int v[@four]; };",
    "struct @Base { virtual ~@Base() = default; virtual int f() const = 0; }; auto @make = [] { return time(0); };",
]
