"""Python values to and from the engine's trees, with one module for each array library."""
