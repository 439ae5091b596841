"""Runs the model on GPUs with PyTorch and Triton. It also runs on the CPU, which is how it is tested."""
