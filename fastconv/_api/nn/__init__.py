"""The layers between the convolutions."""
