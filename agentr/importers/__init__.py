"""Users' files: where their rows are (`sources`, `rows`), and each dialect of a row as one `Conversation`.

A row passes through `conversations`, `messages`, `masks`, `inline` and `ordering`, in that order.
"""
