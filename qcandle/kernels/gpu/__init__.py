"""What the GPU backends share: memory, the table of a batch, and the lowering of ops to kernel launches."""
