"""Reads and writes a run folder, all but its checkpoints: record, journal, metrics and logs."""
