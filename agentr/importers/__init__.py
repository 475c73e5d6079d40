"""Users' files: where their rows are (`sources`, `rows`), and each dialect of a row as one `Conversation`.

A row passes through `conversations`, `messages`, `masks`, `inline` and `ordering`, in that order.

Logs go through `episodes`: a module of `formats` respells each, `stretches` finds the prompt that each reply answered,
and `trajectories` tells which steps failed.
"""
