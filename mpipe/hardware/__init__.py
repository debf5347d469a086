"""Manages devices and the host. Every call that differs between CPU and CUDA lives here."""
