"""Small Gymnasium-style games with the habits of real ones."""

import os
import random
import time

import numpy as np


class Dice:
    """Seeds nothing itself, draws from both global generators, lists a set, and prints."""

    def __init__(self, prize=1.0, flag=None):
        self.prize, self.flag = prize, flag

    def reset(self, seed=None):
        print("noise on standard output")
        return f"Roll {random.random()} {set('abcdefgh')}", {"suffix": "Board"}

    def step(self, action):
        if action == "hang":
            time.sleep(600)
        if action == "die":
            os._exit(1)
        text = {"pid": str(os.getpid()), "picture": np.zeros(2)}.get(action, f"{random.random()} {np.random.rand()}")
        info = {"action_is_valid": action != "dance", "is_success": self.flag}
        reward = {"win": self.prize, "nan": "nan", "raise": None}.get(action, 0)
        return text, np.float32(float(reward)), np.bool_(action == "win"), action == "stall", info


class Old(Dice):
    def step(self, action):
        return "text", 0, False, {}
