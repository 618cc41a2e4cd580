"""Winograd's transforms, and their guards."""
