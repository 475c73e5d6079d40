"""The two vLLM backends: the engine in this process, and `vllm serve`."""
