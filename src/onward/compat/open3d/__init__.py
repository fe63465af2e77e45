"""Provides `onward pipeline`, which stands in for Open3D-ML's launcher and its loops."""
