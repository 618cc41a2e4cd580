"""Block sizes and costs of 8-bit and bfloat16 products."""
