"""Defines the `onward` command, with one file for each subcommand. `main.py` lists them."""
