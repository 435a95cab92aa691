"""Each row's seed, which follows from the setting `seed` and from where the row stands.

Drawn in order of arrival, seeds would depend on timing, and come round again in every engine.
"""

import random

import pyarrow as pa
import ray.data

from hocket.data.ray_internals import next_batch_place


def fix_places(dataset: ray.data.Dataset) -> None:
    """Ray Data numbers its tasks as their blocks arrive."""
    if dataset.context.checkpoint_config is None:
        dataset.context.execution_options.preserve_order = True


def row_seeds(seed: int, batch: pa.Table) -> list[int]:
    """A job that resumes has lost its earlier rows' places, so one with checkpoints goes by ids."""
    checkpoints = ray.data.DataContext.get_current().checkpoint_config
    if checkpoints and checkpoints.id_column in batch.column_names:
        places = batch[checkpoints.id_column].to_pylist()
    else:
        task, number = next_batch_place()
        places = [(task, number, row) for row in range(batch.num_rows)]
    return [random.Random(f"{seed} {place}").getrandbits(63) for place in places]
