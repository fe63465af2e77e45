"""Checkpoints for reuse: `load`, `load_model` and `--weights`."""
