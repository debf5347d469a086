"""Cuts tokens into samples, orders them and batches them."""
