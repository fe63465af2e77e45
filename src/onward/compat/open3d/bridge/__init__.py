"""Runs Open3D-ML's own models and data sets under Onward's loop.

Batchers, losses, samplers, optimizers and metrics are the installed library's. Its loops, which
cannot resume, are the only part that is replaced.
"""
