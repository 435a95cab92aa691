"""Cuts a dataset's blocks to the size of a batch.

A task has at least one block, and its rows are written, checkpointed and retried together. This
touches private names of Ray Data, whose version pyproject.toml bounds.
"""

import ray.data
from ray.data._internal.logical.interfaces import LogicalPlan
from ray.data._internal.logical.operators import StreamingRepartition

# `Dataset.repartition` has no such options. Its task gives out about ten blocks a second, and holds
# a CPU until the stage has taken them all, which on a small cluster starves the writer.
_OPTIONS = {"num_cpus": 0, "_generator_backpressure_num_objects": -1}


def cut_blocks(dataset: ray.data.Dataset, rows: int, tasks: int) -> ray.data.Dataset:
    """At most `tasks` of the dataset's blocks are being cut or handed out at a time."""
    cutting = StreamingRepartition(
        target_num_rows_per_block=rows,
        input_dependencies=[dataset._logical_plan.dag],
        ray_remote_args=dict(_OPTIONS),
        compute=ray.data.TaskPoolStrategy(size=tasks),
    )
    return ray.data.Dataset._from_parent(dataset, LogicalPlan(cutting, dataset.context))
