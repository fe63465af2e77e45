"""Provides `onward cycle`, which stands in for dcm-net's `train_wrapper.py`."""
