"""Gives Python the numbers in opcodes.pxd."""
