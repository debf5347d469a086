"""Start-up, the training loop, and the run folder."""
