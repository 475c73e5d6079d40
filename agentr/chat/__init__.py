"""The conversation model (`messages.py`), and its two edges: replies to actions and verdicts, messages to token ids."""
