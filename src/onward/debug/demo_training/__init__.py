"""Holds only the script of `onward demo`, since a script's folder goes on `sys.path`."""
