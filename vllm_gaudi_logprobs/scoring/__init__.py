"""Scores prompts on any torch device. Nothing here imports vLLM or the bridge."""
