"""The checks of scripts/gpu_checklist.py. Each returns its figures as a sentence, or raises."""
