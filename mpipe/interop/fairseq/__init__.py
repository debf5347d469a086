"""Reads the checkpoints of fairseq."""
