"""The CPU's own tests of geometry and of edge cases, with every check made on a GPU."""

import runpy
from pathlib import Path

import device_calls
import pytest
from support.convolutions import Case

import fastconv as fc

SHARED = {
    "test_conv_values.py": """
        each_kind_of_layer_matches_the_reference random_geometry_matches_the_reference
        channels_at_below_and_above_each_tile widths_at_below_and_above_each_tile
        depthwise_kernels_at_below_and_above_each_chunk a_group_may_have_any_width
        borders_wider_than_a_tile_read_nothing_outside padding_modes_go_round_many_times
        layers_that_take_several_blocks transposed_layers_with_many_phases
        post_ops_follow_the_bias_on_every_solver""",
    "test_conv_edges.py": """
        padding_wider_than_the_kernel stride_larger_than_the_kernel_zeroes_the_gaps
        strided_depthwise_weight_gradient_keeps_its_border_row transposed_with_stride_and_dilation
        output_padding_is_not_zeros same_with_an_even_kernel_pads_after same_with_stride_and_dilation
        an_empty_batch axes_of_size_one_do_not_confuse_the_layout half_precision_is_summed_in_float32
        a_nan_stays_in_its_window_and_does_not_linger""",
}

for file, names in SHARED.items():
    tests = runpy.run_path(str(Path(__file__).parents[1] / "conv" / file))
    globals().update({f"test_{name}": tests[f"test_{name}"] for name in names.split()})


@pytest.fixture
def isa():
    """Here it only picks the sizes and seeds of the cases."""
    return fc.available_isas()[0]


@pytest.fixture(autouse=True)
def _checks_on_the_device(gpu, monkeypatch):
    monkeypatch.setattr(Case, "check", device_calls.check)
