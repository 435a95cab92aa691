"""Every private name of Ray Data that the stage touches. pyproject.toml bounds Ray's version."""

from itertools import count
from typing import Any

import ray.data
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces.task_context import TaskContext
from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator
from ray.data._internal.logical.interfaces import LogicalPlan
from ray.data._internal.logical.operators import StreamingRepartition

_STAGE = "MapBatches(HocketStage)"
# `Dataset.repartition` has no such options. Its task gives out about ten blocks a second, and holds
# a CPU until the stage has taken them all, which on a small cluster starves the writer.
_OPTIONS = {"num_cpus": 0, "_generator_backpressure_num_objects": -1}


def cut_blocks(dataset: ray.data.Dataset, rows: int, tasks: int) -> ray.data.Dataset:
    """A task has at least a block, and its rows are written, checkpointed and retried together.

    At most `tasks` of the dataset's blocks are being cut or handed out at a time.
    """
    cutting = StreamingRepartition(
        target_num_rows_per_block=rows,
        input_dependencies=[dataset._logical_plan.dag],
        ray_remote_args=dict(_OPTIONS),
        compute=ray.data.TaskPoolStrategy(size=tasks),
    )
    return ray.data.Dataset._from_parent(dataset, LogicalPlan(cutting, dataset.context))


def cpus_of_actors(dataset: ray.data.Dataset) -> float:
    """What the actors that make this dataset will hold for as long as it runs."""
    checkpoints = dataset.context.checkpoint_config
    # A resume by `id_column` filters the rows in an actor.
    cpus = 1.0 if checkpoints and not checkpoints.has_generated_id_column else 0.0
    for operator in dataset._logical_plan.dag.post_order_iter():
        compute = getattr(operator, "compute", None)
        if isinstance(compute, ray.data.ActorPoolStrategy):
            cpus += compute.min_size * getattr(operator, "ray_remote_args", {}).get("num_cpus", 1)
    return cpus


def actor_context() -> object | None:
    """What holds the stage in its actor. Ray Data drops it when the actor ends in good order."""
    return ray.data._map_actor_context


def next_batch_place() -> tuple[int, int]:
    """In an actor: its task's number in the stage, and the batch's in that task.

    Both are the same when the task runs again.
    """
    task = TaskContext.get_current()
    assert task is not None
    return task.task_idx, next(task.kwargs.setdefault("hocket_batches", count()))


def end_stages_on_failure(dataset: ray.data.Dataset) -> None:
    callbacks = dataset.context.custom_execution_callback_classes
    if _EndStages not in callbacks:
        callbacks.append(_EndStages)


class _EndStages(ExecutionCallback):
    """Ray Data only drops its handles of actors, and an error's traceback keeps some alive."""

    def __init__(self) -> None:
        self._actors: list[Any] = []

    def on_execution_step(self, executor: Any) -> None:
        if executor._shutdown:  # A last step may end after the callbacks below.
            return
        pools: list[Any] = [
            each.actor_pool
            for each in executor._topology
            if isinstance(each, ActorPoolMapOperator) and _STAGE in each.name
        ]
        self._actors = [
            actor
            for pool in pools
            for actor in (*pool._running_actors, *pool._pending_actors.values())
        ]

    def after_execution_succeeds(self, executor: Any) -> None:
        self._actors = []

    def after_execution_fails(self, executor: Any, error: Exception) -> None:
        while self._actors:
            ray.kill(self._actors.pop())
