"""Reads and writes weights outside a run: other tools' files, `--weights` and `export`."""
