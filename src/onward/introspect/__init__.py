"""Reading the script's frames and bytecode."""
