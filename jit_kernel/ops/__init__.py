"""The built-in ops: for each family, its kernel's declaration, its public functions and its probes."""
