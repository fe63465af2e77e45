"""Reading and writing weights outside a run: other tools' files, `--weights` and `export`."""
