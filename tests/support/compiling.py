"""For tests of the back end of `torch.compile`."""

import torch
from torch.utils._pytree import tree_leaves

from fastconv.interop.torch import report


def compiled(model, **options):
    return torch.compile(model, backend="fastconv", **options)


def pieces(model):
    """The operators of each piece that fastconv ran."""
    return [entry.kind for entry in report(model) if entry.on_fastconv]


def left_to_pytorch(model):
    return {entry.kind: entry.reason for entry in report(model) if not entry.on_fastconv}


def assert_same(found, expected, label=""):
    """In values, and in the strides that decide which views exist."""
    for i, (ours, theirs) in enumerate(zip(tree_leaves(found), tree_leaves(expected), strict=True)):
        where = f"{label} result {i}"
        tolerance = {torch.float64: 1e-10, torch.bfloat16: 2**-5}.get(theirs.dtype, 1e-4)
        tolerance *= max([1e-2, *theirs.detach().abs().flatten().tolist()])
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, msg=f"{where}: {{}}".format)
        steps = [
            [step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1] for t in (ours, theirs)
        ]
        assert steps[0] == steps[1], where
        assert ours.requires_grad == theirs.requires_grad, where
