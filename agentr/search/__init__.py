"""The trajectory tree and Monte Carlo tree search.

- A candidate that ends the episode at once counts as `search.rollouts` rollouts, like each of its siblings.
- A subtree whose every path has ended is never selected again.
- A rollout that overflows the context has no outcome. It is counted, and never paired.
- A fault of the environment or of a request fails the task, and leaves its tree missing. It is never a reward of 0.
- A budget is a hard limit. Near its end, fewer rollouts go on, so that those can finish.
"""
