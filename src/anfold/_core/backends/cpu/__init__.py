"""The CPU backend: loop IR to machine code through LLVM, and the thread pool that runs it."""
