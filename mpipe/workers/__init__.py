"""The launch, supervision and end of worker processes."""
