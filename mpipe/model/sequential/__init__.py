"""A user's own sequence of layers."""
