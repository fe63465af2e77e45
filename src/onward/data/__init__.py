"""Sample order and batches, as functions of the seed and the position."""
