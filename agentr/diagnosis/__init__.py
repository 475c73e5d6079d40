"""Find out what an agent gets wrong: replay its failures, or read its logs, and group the findings."""
