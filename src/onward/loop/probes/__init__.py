"""The parts of `onward check` and `onward replay` that work inside the worker."""
