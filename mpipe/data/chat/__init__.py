"""Conversations: their records, chat templates, the tokens that count, and their prepared files."""
