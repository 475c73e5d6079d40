"""The measuring scripts.

Those with a `main` are run by their path, and their docstrings hold their last figures. The others are the rows of
scripts/bench.py: each function runs in a process of its own and returns plain data.
"""
