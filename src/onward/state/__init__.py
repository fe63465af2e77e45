"""Turning the script's objects into a snapshot's file, and back."""
