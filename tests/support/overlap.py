"""A rank of tests/distributed/test_overlap.py."""

import os

from onward import compat
from onward.distributed import overlapped_sum, world
from onward.methods.backprop import Backprop
from support import scenarios


def train(settings, *, overlaps):
    """With a bucket for about every weight. Prints a mark for each that is sent within a backward pass."""
    start_sum, world._BUCKET_BYTES = world.start_sum, 4096

    def watched(bucket):
        os.write(1, b"<after>" if compat.current_graph_task_id() == -1 else b"<within>")
        return start_sum(bucket)

    overlapped_sum.start_sum = watched
    if not overlaps:
        Backprop.expect_reduce = lambda self: None
    scenarios.train(settings)
