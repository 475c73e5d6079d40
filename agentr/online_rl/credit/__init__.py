"""Who gets the credit in online RL: advantages, group filters and signs of collapse, as pure functions."""
