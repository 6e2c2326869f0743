"""Why a kernel could not be built or loaded. Bad arguments raise TypeError or ValueError instead."""


class JitKernelError(RuntimeError):
    """Base class. `transient` is true if trying again may succeed with nothing reinstalled or edited."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class ToolchainError(JitKernelError):
    """A compiler, the driver or the GPU is missing, or they do not fit together."""


class CompileError(JitKernelError):
    """The compiler rejected the sources, was killed, or ran out of time."""


class CacheError(JitKernelError):
    """The cache cannot be used, or lacks a build while compiling is switched off."""


def is_transient(error: BaseException) -> bool:
    """Whether trying again may succeed with nothing changed."""
    lacks_memory = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"  # torch's, or CuPy's
    return getattr(error, "transient", lacks_memory or isinstance(error, OSError))
