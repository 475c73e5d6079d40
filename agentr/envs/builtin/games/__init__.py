"""RAGEN's small games: a bandit, Sokoban and FrozenLake."""
