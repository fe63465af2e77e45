"""Slurm: submitting a run, and seeing it through a job's time limits and pre-emptions."""
