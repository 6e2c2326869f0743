from jit_kernel.testing.emulator.device import Device


class Watched(Device):
    """An emulated device that remembers its last launch."""

    def launch(self, library, name, symbol, shape, *rest):
        self.symbol, self.shape = symbol, shape
        super().launch(library, name, symbol, shape, *rest)
