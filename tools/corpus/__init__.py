"""Real .cu files from PyPI, built as they are."""
