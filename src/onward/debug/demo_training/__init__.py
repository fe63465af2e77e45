"""The script that `onward demo` runs. It has a folder to itself, as that goes on `sys.path`."""
