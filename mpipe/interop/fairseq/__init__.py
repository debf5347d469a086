"""The checkpoints of fairseq."""
