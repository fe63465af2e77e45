"""The `onward` command: one file per subcommand, which parses and prints."""
