"""Reading a running script: its frames, its variables and its bytecode.

A script keeps much of its state in plain variables and in the iterators of its `for` statements,
and Python offers no way to save those. This package finds them:

- `frames.py` lists the script's own frames, and reads and writes their variables.
- `bytecode.py` tells from a frame's code which variables can still be read, and where on its stack
  the iterators of the open `for` statements lie.
- `stack.py` reads those off the stack, and `iterators.py` reads and sets their counts.
- `variables.py` puts these together, and names each variable.
- `unwinding.py` tells a loop that `break` has ended from one that an exception has.

All of it depends on CPython's internals, so `iterators.is_supported` tries it out first. It needs
no torch: `tests/introspect` runs on any Python that has pytest.
"""
