"""Capturing and replaying CUDA graphs."""
