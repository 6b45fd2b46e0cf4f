"""What holds the tensors."""
