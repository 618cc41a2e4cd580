"""Block sizes and costs of the layers between the convolutions."""
