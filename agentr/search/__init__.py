"""The trajectory tree and Monte Carlo tree search."""
