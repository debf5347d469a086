"""Reads and writes models and tokenizers in the formats of other libraries."""
