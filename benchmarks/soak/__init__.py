"""Many random faults at runs of one and of two ranks."""
