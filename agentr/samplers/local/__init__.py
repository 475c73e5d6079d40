"""The transformers backend: generation in this process, without vLLM.

Requests join and leave a running batch. Their tokens form a prefix tree, cached within `engine.cache_gb`, so a node's
prefix is computed once for its children, its rollouts and its judge. Each request draws from its own seed, and one that
draws what another drew at the same place costs nothing. In float32, greedy output and log-probabilities equal the plain
model's; the tests hold that for Llama, Qwen3, Mistral, Gemma 3, GPT-2 and GPT-NeoX. When the cache is full, the newest
requests go first, so that episodes under way finish before their prefixes are evicted.

On a CPU, `agentr.cpu` packs the linear layers and runs attention in kernels of its own.

The cache sits behind transformers' attention interface, and each model is probed as it loads. One that does not fit
(recurrent layers, ALiBi, capped attention logits, attention sinks, positions scaled by length) is sampled in plain
batches, with a warning. Training falls back to separate rows in the same cases.
"""
