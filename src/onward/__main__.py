"""`python -m onward` is the `onward` command."""

from onward.cli.main import main

main()
