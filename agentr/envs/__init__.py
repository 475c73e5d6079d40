"""The environment contract, checked replay, and the built-in environments."""
