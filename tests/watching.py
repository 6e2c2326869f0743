from jit_kernel.testing.emulator.device import Device


class Watched(Device):
    """An emulated device that remembers its last launch, and the last code that it loaded."""

    def load(self, ptx, resources):
        self.ptx = ptx
        return super().load(ptx, resources)

    def launch(self, library, name, symbol, shape, *rest):
        self.symbol, self.shape = symbol, shape
        super().launch(library, name, symbol, shape, *rest)
