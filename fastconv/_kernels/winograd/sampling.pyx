"""Gives Python the constants of sampling.pxd, by which it sizes scratch."""
