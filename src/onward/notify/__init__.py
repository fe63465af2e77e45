"""Tells a run's owner of its restarts and its end, through the command of `--notify`."""
