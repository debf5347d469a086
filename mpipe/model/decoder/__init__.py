"""The built-in Megatron-style decoder."""
