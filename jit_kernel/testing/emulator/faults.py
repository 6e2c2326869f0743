"""What goes wrong in an emulated kernel."""


class KernelFault(RuntimeError):
    """A kernel did something that would crash it on a GPU, hang it, or make its result depend on luck."""

    __module__ = "jit_kernel.testing"


class NotEmulated(KernelFault, NotImplementedError):
    """It reached an instruction that the emulator lacks."""


class Fault(Exception):
    """Raised inside an instruction. The machine adds the source line, the block and the thread."""

    def __init__(
        self, thread: int, text: str, other: tuple[int, int] | None = None, origin: tuple[int, int] | None = None
    ) -> None:
        """`other` is a second thread and its instruction's number. `origin` is the same for a bad value's load."""
        self.thread, self.text, self.other, self.origin = int(thread), text, other, origin


class Unsupported(Exception):
    """Raised while an instruction is decoded."""
