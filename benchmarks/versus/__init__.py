"""Measures kvbaton beside vLLM, on loads whose requests differ in length."""
