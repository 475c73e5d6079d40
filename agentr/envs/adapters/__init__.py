"""Environments that run elsewhere: AgentGym and OpenEnv servers, and Gymnasium-style games.

An instance is reused from one episode to the next. After an error or a timeout it is replaced and the episode is
replayed, so no step is sent twice to the same episode. A second fault on that step fails the task; it is never scored
as 0. Search needs the same task and actions to give the same observations, and reports the first one that differs.
"""
