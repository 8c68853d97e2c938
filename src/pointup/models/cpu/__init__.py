"""The surface network on a CPU: SIMD kernels that read its weights and need no PyTorch."""
