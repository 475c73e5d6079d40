"""Opens and closes what the stages work with: the actor, the judge and the environments."""
