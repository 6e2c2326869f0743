"""The private ops of a decode step. They run only on a GPU, and have no reference implementation."""
