"""Samples, their order, and batches."""
