"""What a call computes: ops on described tensors."""
