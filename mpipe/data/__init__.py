"""Turns text into token files, and token files into ordered samples."""
