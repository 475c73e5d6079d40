"""Opens and closes what the stages work with: the policy, the environments, the trackers and work on many tasks."""
