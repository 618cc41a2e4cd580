cpdef enum:
    SAMPLE = 8  # neighbouring pixels that the check of a weight gradient takes at a time
