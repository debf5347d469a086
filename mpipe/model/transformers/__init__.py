"""Any causal model of `transformers` that is a chain of blocks. Its units run that library's own code."""
