"""Holds helpers for files, sizes, seeds and the Hugging Face Hub."""
