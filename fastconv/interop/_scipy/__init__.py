"""The drop-ins of `fastconv.ndimage` and `fastconv.signal`."""
