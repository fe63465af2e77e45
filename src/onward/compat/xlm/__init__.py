"""Provides `onward splits`, which stands in for Large-XLM's `split_trainer.py`."""
