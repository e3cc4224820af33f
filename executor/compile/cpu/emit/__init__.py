"""What all native code for ops is written with: tensors, checks, allocation and kernel launches."""
