"""`onward check`, `replay` and `demo`."""
