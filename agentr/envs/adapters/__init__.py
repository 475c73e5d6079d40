"""Environments that run elsewhere: AgentGym and OpenEnv servers, and Gymnasium-style games."""
