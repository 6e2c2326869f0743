"""What each instruction does, as NVIDIA's manual of PTX says. tests/emulator/test_against_gpu.py checks that."""

from . import atomics, barriers, bits, calls, control, convert, copies, floating, matrix, moves, warp  # noqa: F401
