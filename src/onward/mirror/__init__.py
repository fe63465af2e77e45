"""Keeps a copy of a run in a bucket, for `--mirror`. `mirror.py` is what the supervisor calls."""
