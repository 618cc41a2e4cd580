"""What a call computes: ops on described tensors. Nothing here has a call's array or picks a solver."""
