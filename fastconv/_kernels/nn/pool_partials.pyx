"""Gives Python the sizes of pool_partials.pxd."""

PARTIAL_BYTES = sizeof(Partial)
