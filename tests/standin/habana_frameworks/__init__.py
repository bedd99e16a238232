"""A stand-in for Intel's PyTorch bridge, just enough to run vllm-gaudi on a CPU.

It is for tests only, and is put on the path only where the real package is absent.
"""
