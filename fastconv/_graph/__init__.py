"""What a call computes: ops on described tensors. Nothing here holds a caller's array, or chooses an algorithm."""
