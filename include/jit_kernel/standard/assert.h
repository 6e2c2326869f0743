// NVRTC's own assert does not see the source's NDEBUG.
// clang-format off
#ifdef NDEBUG
#define assert(...) static_cast<void>(0)
#else
#define assert assert
#endif
