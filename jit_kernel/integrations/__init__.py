"""Our ops inside other libraries. Only `patching` is imported with the package."""
