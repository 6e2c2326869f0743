// What an installed package links in place of CUDA's runtime: see jit_kernel/packages/toolkit.py.
//
// Each function of that runtime jumps through a slot, which holds either the real function or the emulator's. One that
// may take a kernel first has it built. The build defines FORMAT and RUNTIME, and lists the functions in functions.h.
#include <dlfcn.h>

#define JIT_KERNEL_PACKAGE
namespace {
void prepare();
void require_loader();
}  // namespace
#include "registry.cc"

// These are weak, since a process with no Python may load the library too.
#define PYTHON(result, name, ...) extern "C" __attribute__((weak, visibility("default"))) result name(__VA_ARGS__)
PYTHON(int, PyGILState_Check);
PYTHON(int, PyGILState_Ensure);
PYTHON(void, PyGILState_Release, int);
PYTHON(void*, PySys_GetObject, const char*);
PYTHON(void*, PyImport_ImportModule, const char*);
PYTHON(void*, PyObject_CallFunction, void*, const char*, ...);
PYTHON(void*, PyObject_CallMethod, void*, const char*, const char*, ...);
PYTHON(void*, PyObject_Str, void*);
PYTHON(const char*, PyUnicode_AsUTF8, void*);
PYTHON(void*, PyCFunction_NewEx, const void*, void*, void*);
PYTHON(int, PyCallable_Check, void*);
PYTHON(void*, Py_BuildValue, const char*, ...);
PYTHON(int, PyErr_ExceptionMatches, void*);
PYTHON(void, PyErr_Fetch, void**, void**, void**);
PYTHON(void, PyErr_SetString, void*, const char*);
PYTHON(void, PyErr_Clear);
extern "C" __attribute__((weak, visibility("default"))) void *PyExc_ImportError, *PyExc_ModuleNotFoundError;

namespace {

// Functions that take kernels have at most this many words of arguments, all in integer registers or on the stack.
#define WORDS(type) type a, type b, type c, type d, type e, type f, type g, type h, type i, type j, type k, type l

// The kernel or variable is the first or second argument, unless it lies in the parameters of a graph's node.
template <void** slot, bool is_for_graph>
long with_kernel(WORDS(const void*)) {
  if constexpr (is_for_graph) {
    for (const auto& each : *instances) {
      if (!each.second.is_registered) fetch(each.second.unit, -1);
    }
  }
  ready(a), ready(b);
  return reinterpret_cast<long (*)(WORDS(const void*))>(*slot)(WORDS());
}

constexpr bool is_for_graph(std::string_view name) { return name.find("Graph") != name.npos; }

}  // namespace

#ifdef __aarch64__
#define THROUGH(slot) "adrp x16, " slot "\nldr x16, [x16, :lo12:" slot "]\nbr x16"
#else
#define THROUGH(slot) "jmp *" slot "(%rip)"
#endif
#define DEFINE(name, slot)                                                                                 \
  asm(".pushsection .text\n.balign 8\n.globl " name "\n.hidden " name "\n.type " name ", %function\n" name \
      ":\n" THROUGH(slot) "\n.popsection");

extern "C" {
#define PLAIN(name)     \
  void* slot_of_##name; \
  DEFINE(#name, "slot_of_" #name)
#define TAKES_KERNEL(name)                                                     \
  void* slot_of_##name;                                                        \
  auto* wrapper_of_##name = with_kernel<&slot_of_##name, is_for_graph(#name)>; \
  DEFINE(#name, "wrapper_of_" #name)
#include "functions.h"
#undef PLAIN
#undef TAKES_KERNEL
}

namespace {

struct Slot {
  const char* name;
  void** address;
};
const Slot kSlots[] = {
#define PLAIN(name) {#name, &slot_of_##name},
#define TAKES_KERNEL(name) {#name, &slot_of_##name},
#include "functions.h"
};

void* ignore() { return nullptr; }
void refuse() {
  throw std::runtime_error("this needs " RUNTIME
                           ", which a CUDA build of torch loads. Without a GPU, only lazy kernels "
                           "run, and only inside jit_kernel.testing.emulate()");
}

using Find = void* (*)(const char* name);

void fill_slots(Find find) {
  for (const Slot& slot : kSlots) {
    // nvcc's objects register themselves as the library is loaded, which must work anywhere.
    const bool is_optional = std::strstr(slot.name, "egister") && slot.name[0] == '_';
    void* const found = find(slot.name);
    *slot.address = found ? found : is_optional ? reinterpret_cast<void*>(ignore) : reinterpret_cast<void*>(refuse);
  }
}

std::atomic<bool> is_attached{false};

void configure(const Loader* loader, Find find) {
  if (find) fill_slots(find);
  jit_kernel_loader = loader;
  is_attached = true;
}

// The caller holds the GIL. Returns an error, if there is one.
std::string attach() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(configure), &library);
  std::string names;
  for (const Slot& slot : kSlots) names.append(slot.name).append(" ");
  void* const module = PyImport_ImportModule("jit_kernel.packages.installed");
  if (module && PyObject_CallMethod(module, "attach", "iyls", FORMAT, library.dli_fname, configure, names.c_str())) {
    return "";
  }
  const bool is_missing = !module && PyErr_ExceptionMatches(PyExc_ModuleNotFoundError);
  void *type, *value, *trace;
  PyErr_Fetch(&type, &value, &trace);
  void* const text = PyObject_Str(value);
  const char* const said = text ? PyUnicode_AsUTF8(text) : nullptr;
  PyErr_Clear();
  const std::string advice = "its kernels are built at their first launch, so `pip install -U jit-kernel`: ";
  return std::string(library.dli_fname) + " cannot be used; " + (is_missing ? advice : "") + (said ? said : "");
}

// A static initialiser may launch before `on_return` has run.
void require_loader() {
  if (is_attached) return;
  if (!PyGILState_Ensure)
    throw std::runtime_error("this library's kernels are built by jit-kernel, which needs Python");
  const int state = PyGILState_Ensure();
  const std::string error = attach();
  PyGILState_Release(state);
  if (!error.empty()) throw std::runtime_error(error);
}

void* on_return(void* earlier_profiler, void*) {
  if (!PyObject_CallFunction(PySys_GetObject("setprofile"), "(O)", earlier_profiler)) return nullptr;
  const std::string error = is_attached ? "" : attach();
  if (error.empty()) return Py_BuildValue("");
  PyErr_SetString(PyExc_ImportError, error.c_str());
  return nullptr;
}

// This runs under the dynamic loader's lock. Python code here could lose the GIL to a thread that wants that lock, and
// could not raise. So it only sets a profile function, which Python calls once, as soon as `dlopen` has returned.
void prepare() {
  static void* const runtime = dlopen(RUNTIME, RTLD_NOW);
  fill_slots([](const char* name) { return runtime ? dlsym(runtime, name) : nullptr; });
  if (!unit_count() || !PyGILState_Check || !PyGILState_Check()) return;
  static const struct {
    const char* name;
    void* (*function)(void*, void*);
    int flags;
    const char* doc;
  } method{"attach", on_return, 1, nullptr};
  void* const earlier = PyObject_CallFunction(PySys_GetObject("getprofile"), nullptr);
  if (earlier && earlier != Py_BuildValue("") && !PyCallable_Check(earlier)) {
    attach();  // cProfile's cannot be put back. Any error shows again at the first launch.
  } else if (earlier) {
    PyObject_CallFunction(PySys_GetObject("setprofile"), "(O)", PyCFunction_NewEx(&method, earlier, nullptr));
  }
  PyErr_Clear();
}

}  // namespace
