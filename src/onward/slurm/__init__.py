"""Running inside a Slurm job, and `onward submit`."""
