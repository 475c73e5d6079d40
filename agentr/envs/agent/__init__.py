"""`--env agent`: a user's own program as an environment. It calls our endpoint, and each model call is a turn.

`env.py` plays the turns, `endpoint.py` serves the calls in each dialect, and `programs.py` starts and ends the program.
"""
