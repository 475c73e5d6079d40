"""The search stage, run elsewhere: on Ray, or as the jobs of an array."""
