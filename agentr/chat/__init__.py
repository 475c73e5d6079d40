"""Replies to actions and verdicts; messages to token ids."""
