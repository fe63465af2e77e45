"""Finds, checks and reads other tools' checkpoints without torch. `weights` adds the tensors."""
