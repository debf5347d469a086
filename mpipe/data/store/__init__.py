"""Reads text and token files on the disk."""
