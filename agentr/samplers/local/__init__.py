"""The transformers backend: generation in this process, without vLLM."""
