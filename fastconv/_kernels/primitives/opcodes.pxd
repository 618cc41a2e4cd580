# The codes of the post-ops that tiles apply themselves. The others follow them, in activations.pxd: tiles do not
# depend on that file, so a new op rebuilds none of them.

cdef enum:
    FUSED_CLIP, FUSED_ADD
