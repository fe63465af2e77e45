"""`make test-gpu`: real launches on a real GPU, in one table. See `__main__.py`."""
