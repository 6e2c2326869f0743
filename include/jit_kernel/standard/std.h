// The parts of namespace std that kernels use most. libcu++ supplies others, but takes over a second to compile, may
// not be installed, and counts CUDA's half types as floating point, which the host's library does not.
// clang-format off
namespace std {

using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::intptr_t; using ::ptrdiff_t;
using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t; using ::uintptr_t; using ::size_t;
using ::intmax_t; using ::int_fast8_t; using ::int_fast16_t; using ::int_fast32_t; using ::int_fast64_t;
using ::uintmax_t; using ::uint_fast8_t; using ::uint_fast16_t; using ::uint_fast32_t; using ::uint_fast64_t;
using ::abs; using ::memcpy; using ::memset; using ::printf; using ::malloc; using ::free;
typedef decltype(nullptr) nullptr_t;

template <class T, T V> struct integral_constant {
  static constexpr T value = V;
  typedef T value_type;
  typedef integral_constant type;
  constexpr operator T() const noexcept { return V; }
  constexpr T operator()() const noexcept { return V; }
};
template <bool V> using bool_constant = integral_constant<bool, V>;
typedef bool_constant<true> true_type;
typedef bool_constant<false> false_type;
// A structured binding looks for the user's specialisations of these.
template <class> struct tuple_size;
template <size_t, class> struct tuple_element;

template <class...> using void_t = void;
template <class T> __device__ T&& declval() noexcept;

template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { typedef T type; };
template <bool V, class T = void> using enable_if_t = typename enable_if<V, T>::type;
template <bool, class A, class B> struct conditional { typedef A type; };
template <class A, class B> struct conditional<false, A, B> { typedef B type; };
template <bool V, class A, class B> using conditional_t = typename conditional<V, A, B>::type;
template <class, class> struct is_same : false_type {};
template <class T> struct is_same<T, T> : true_type {};
template <class A, class B> constexpr bool is_same_v = is_same<A, B>::value;

#define JIT_RESULT(name) template <class T> using name##_t = typename name<T>::type;
#define JIT_REMOVE(name, ...) \
  template <class T> struct name { typedef T type; }; \
  template <class T> struct name<__VA_ARGS__> { typedef T type; }; \
  JIT_RESULT(name)
JIT_REMOVE(remove_const, const T)
JIT_REMOVE(remove_volatile, volatile T)
template <class T> struct remove_cv : remove_const<remove_volatile_t<T>> {};
JIT_RESULT(remove_cv)
JIT_RESULT(remove_reference)
template <class T> struct remove_cvref : remove_cv<remove_reference_t<T>> {};
JIT_RESULT(remove_cvref)

#define JIT_TRAIT(name, ...) \
  template <class T> struct name : bool_constant<(__VA_ARGS__)> {}; \
  template <class T> constexpr bool name##_v = name<T>::value;
template <class T, class... Others> struct jit_kernel_among : false_type {};
template <class T, class First, class... Others>
struct jit_kernel_among<T, First, Others...>
    : bool_constant<is_same<remove_cv_t<T>, First>::value || jit_kernel_among<T, Others...>::value> {};
#if __cplusplus >= 202002L
#define JIT_CHAR8 char8_t
#else
#define JIT_CHAR8 char
#endif
JIT_TRAIT(is_floating_point, jit_kernel_among<T, float, double, long double>::value)
JIT_TRAIT(is_integral, jit_kernel_among<T, bool, char, signed char, unsigned char, wchar_t, JIT_CHAR8, char16_t,
                                        char32_t, short, unsigned short, int, unsigned, long, unsigned long, long long,
                                        unsigned long long>::value)
JIT_TRAIT(is_arithmetic, is_integral<T>::value || is_floating_point<T>::value)
template <class T, bool = is_arithmetic<T>::value> struct jit_kernel_signed : false_type {};
template <class T> struct jit_kernel_signed<T, true> : bool_constant<(T(-1) < T(0))> {};
JIT_TRAIT(is_signed, jit_kernel_signed<T>::value)
JIT_TRAIT(is_unsigned, is_arithmetic<T>::value && !is_signed<T>::value)
JIT_TRAIT(is_void, is_same<remove_cv_t<T>, void>::value)
JIT_TRAIT(is_const, !is_same<T, remove_const_t<T>>::value)
JIT_TRAIT(is_enum, __is_enum(T))
JIT_TRAIT(is_class, __is_class(T))
JIT_TRAIT(is_trivially_constructible, __is_trivially_constructible(T))
JIT_TRAIT(is_trivially_copyable, __is_trivially_copyable(T))

// The default alignment depends on the host's library, so there is none.
template <size_t N, size_t A> struct aligned_storage {
  struct alignas(A) type {
    unsigned char bytes[N];
  };
};
template <size_t N, size_t A> using aligned_storage_t = typename aligned_storage<N, A>::type;

template <class T> constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T, class F> constexpr const T& min(const T& a, const T& b, F less) { return less(b, a) ? b : a; }
template <class T, class F> constexpr const T& max(const T& a, const T& b, F less) { return less(a, b) ? b : a; }
template <class T> constexpr T min(initializer_list<T> values) {
  T least = *values.begin();
  for (const T& value : values) least = std::min(least, value);
  return least;
}
template <class T> constexpr T max(initializer_list<T> values) {
  T most = *values.begin();
  for (const T& value : values) most = std::max(most, value);
  return most;
}
template <class T> constexpr const T& clamp(const T& x, const T& low, const T& high) {
  return x < low ? low : high < x ? high : x;
}
template <class T> constexpr void swap(T& a, T& b) {
  T held = static_cast<T&&>(a);
  a = static_cast<T&&>(b);
  b = static_cast<T&&>(held);
}
template <class To, class From> constexpr To bit_cast(const From& from) noexcept { return __builtin_bit_cast(To, from); }

template <class T, size_t N> constexpr size_t size(const T (&)[N]) noexcept { return N; }
template <class T> constexpr auto size(const T& range) -> decltype(range.size()) { return range.size(); }

struct input_iterator_tag {};
struct output_iterator_tag {};
struct forward_iterator_tag : input_iterator_tag {};
struct bidirectional_iterator_tag : forward_iterator_tag {};
struct random_access_iterator_tag : bidirectional_iterator_tag {};

enum float_round_style { round_indeterminate = -1, round_toward_zero, round_to_nearest };
enum float_denorm_style { denorm_indeterminate = -1, denorm_absent, denorm_present };

// Of a type that it does not know, every answer is zero.
template <class T> struct numeric_limits {
 private:
  static constexpr bool is_float = is_same<T, float>::value, is_real = is_float || is_same<T, double>::value;
  template <class U = T> static constexpr enable_if_t<is_arithmetic<U>::value, T> of(float f, double d, T otherwise) {
    return is_float ? T(f) : is_real ? T(d) : otherwise;
  }
  template <class U = T> static constexpr enable_if_t<!is_arithmetic<U>::value, T> of(float, double, T) { return T(); }
  template <class U = T> static constexpr enable_if_t<is_integral<U>::value, T> bits(bool lowest) {
    return lowest ? T(is_signed ? ~0ull << digits % 64 : 0) : T(~0ull >> (64 - digits));
  }
  template <class U = T> static constexpr enable_if_t<!is_integral<U>::value, T> bits(bool) { return T(); }
  static_assert(!jit_kernel_among<T, long double, __int128, unsigned __int128>::value, "no limits for a 128-bit type");

 public:
  static constexpr bool is_specialized = is_arithmetic<T>::value, is_bounded = is_specialized;
  static constexpr bool is_integer = is_integral<T>::value, is_exact = is_integer, is_signed = std::is_signed<T>::value;
  static constexpr bool has_infinity = is_real, has_quiet_NaN = is_real, has_signaling_NaN = is_real, is_iec559 = is_real;
  static constexpr bool has_denorm_loss = false, tinyness_before = false, traps = is_integer;
  static constexpr float_denorm_style has_denorm = is_real ? denorm_present : denorm_absent;
  static constexpr float_round_style round_style = is_real ? round_to_nearest : round_toward_zero;
  static constexpr int radix = 2 * is_specialized;
  static constexpr int digits =
      is_float ? 24 : is_real ? 53 : is_same<T, bool>::value ? 1 : is_integer ? 8 * int(sizeof(T)) - is_signed : 0;
  static constexpr int min_exponent = is_float ? -125 : is_real ? -1021 : 0;
  static constexpr int max_exponent = is_float ? 128 : is_real ? 1024 : 0;
  static constexpr T min() noexcept { return of(FLT_MIN, DBL_MIN, bits(true)); }
  static constexpr T max() noexcept { return of(FLT_MAX, DBL_MAX, bits(false)); }
  static constexpr T lowest() noexcept { return of(-FLT_MAX, -DBL_MAX, bits(true)); }
  static constexpr T epsilon() noexcept { return of(FLT_EPSILON, DBL_EPSILON, T()); }
  static constexpr T infinity() noexcept { return of(INFINITY, HUGE_VAL, T()); }
  static constexpr T quiet_NaN() noexcept { return of(NAN, __builtin_bit_cast(double, 0x7ff8000000000000ull), T()); }
  static constexpr T denorm_min() noexcept { return of(FLT_TRUE_MIN, __builtin_bit_cast(double, 1ull), T()); }
};
template <class T> struct numeric_limits<const T> : numeric_limits<T> {};
template <class T> struct numeric_limits<volatile T> : numeric_limits<T> {};
template <class T> struct numeric_limits<const volatile T> : numeric_limits<T> {};

}  // namespace std
