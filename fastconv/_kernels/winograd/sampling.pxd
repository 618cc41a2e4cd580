cpdef enum:
    SAMPLE = 8  # neighbouring pixels that the check of a weight gradient takes at a time
    WORD = 16   # pixels whose bits, set where they are not zero, make one real
