"""The loop IR: kernels free of sizes, and the launches that give them sizes and buffers."""
