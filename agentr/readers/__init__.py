"""Readers of users' files: task lists, conversations and tables."""
