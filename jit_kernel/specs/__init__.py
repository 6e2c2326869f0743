"""Plain descriptions of what to build and of what was built. Every layer above shares them."""
