"""Holds snapshots in memory and checkpoints on disk."""
