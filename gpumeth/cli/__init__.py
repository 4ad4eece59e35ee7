"""The command line, which parses options, calls the public API and prints a summary."""
