"""Readers for GGUF, GGML, llama2.c and safetensors files, and the Hub."""
