"""The cost model: fitting its constants, and measuring its regret."""
