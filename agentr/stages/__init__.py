"""The steps of the method. Each takes what it needs, owns its files and returns a typed result."""
