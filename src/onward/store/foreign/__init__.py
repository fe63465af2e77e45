"""Other tools' checkpoints: which is the newest, and whether it is whole. Needs no torch."""
