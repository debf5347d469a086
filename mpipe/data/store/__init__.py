"""Text and token files on the disk."""
