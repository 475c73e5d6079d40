"""`agentr rl`: sample groups of episodes, weigh their tokens, update, and watch for collapse."""
