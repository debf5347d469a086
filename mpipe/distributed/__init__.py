"""Carries all communication between ranks."""
