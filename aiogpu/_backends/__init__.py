"""The devices: one protocol, and its CUDA and CPU implementations."""
