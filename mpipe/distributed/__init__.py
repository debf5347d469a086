"""All communication between ranks."""
