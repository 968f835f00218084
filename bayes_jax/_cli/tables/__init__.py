"""Reads and writes the table files of the command line."""
