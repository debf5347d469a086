"""Tokenizers, and turning text into token files."""
