"""Snapshots in memory and checkpoints on disk."""
