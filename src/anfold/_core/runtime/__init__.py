"""What every backend builds on: devices, buffers, arrays and the kernel cache."""
