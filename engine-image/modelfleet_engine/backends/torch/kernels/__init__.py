"""The forward pass's operations as Triton kernels. `plain.py` says what each computes."""
