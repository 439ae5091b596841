"""The backend for GPUs. It also runs on the CPU, which is how it is tested."""
