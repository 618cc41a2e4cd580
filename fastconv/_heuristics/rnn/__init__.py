"""Block sizes and costs of recurrent layers."""
