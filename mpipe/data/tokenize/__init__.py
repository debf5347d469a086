"""Loads tokenizers, and turns text into token files."""
