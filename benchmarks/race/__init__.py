"""Races of layers and models: against the peers, against another checkout, and on a GPU."""
