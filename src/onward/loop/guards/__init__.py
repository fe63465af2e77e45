"""What watches a run for bad steps, and counts what it leaves out."""
