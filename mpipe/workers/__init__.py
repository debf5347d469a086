"""Launches, supervises and ends worker processes."""
