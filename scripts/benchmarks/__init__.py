"""The measurements of scripts/bench.py. Each function runs in a process of its own and returns plain data."""
