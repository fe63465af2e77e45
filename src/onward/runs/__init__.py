"""The run folder: its paths, lock, journal and metrics."""
