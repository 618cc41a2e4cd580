"""Gives Python the constant of sampling.pxd, by which it sizes scratch."""
