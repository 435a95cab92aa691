"""`build_processor`: a model's work on each row, as a function from dataset to dataset."""

from collections.abc import Mapping
from typing import Any, Literal

import pyarrow as pa
import ray.data

from hocket.actors.hosts.ray_placement import Inventory
from hocket.data.pool import Concurrency, Pool
from hocket.data.ray_internals import cpus_of_actors, cut_blocks, end_stages_on_failure
from hocket.data.recipe import Recipe, RowFunction
from hocket.data.seeds import fix_places
from hocket.data.stage import HocketStage
from hocket.data.tasks import Embed, Generate, Task
from hocket.data.values import RowError
from hocket.params import SamplingParams
from hocket.runtime.config import EngineConfig


class Processor:
    """Adds a stage to a dataset. Its engines start when that runs, and end with it."""

    def __init__(self, pool: Pool, recipe: Recipe, actor_options: Mapping[str, Any]) -> None:
        self._pool = pool
        self._recipe = recipe
        self._actor_options = actor_options

    def __call__(self, dataset: ray.data.Dataset) -> ray.data.Dataset:
        if not isinstance(dataset, ray.data.Dataset):
            raise TypeError(f"expected a ray.data.Dataset, not {type(dataset).__name__}")
        pool = self._pool
        try:
            schema = dataset.schema(fetch_if_missing=False)
        except (pa.ArrowTypeError, pa.ArrowInvalid):  # `from_items` with an 8 here and an "8" there
            schema = None
            pool = pool.block_by_block()
        if schema and schema.names:
            self._recipe.check(schema.names)
        held_cpus = cpus_of_actors(dataset)
        pool = pool.fitted(Inventory.read(), held_cpus)
        _limit_cpus(dataset.context.execution_options, pool.whole_cpus)
        end_stages_on_failure(dataset)
        if pool.config.seed is not None:
            fix_places(dataset)
        if pool.joins_blocks and not (schema and isinstance(schema.base_schema, pa.Schema)):
            # Converted a batch at a time, a pandas column that is null there would lose its type.
            dataset = dataset.map_batches(
                _as_arrow,
                batch_size=None,
                batch_format="pyarrow",
                udf_modifying_row_count=False,
                num_cpus=0 if held_cpus else None,  # Those actors may hold all.
            )
        return cut_blocks(dataset, pool.batch_size, tasks=pool.least).map_batches(
            HocketStage,
            fn_constructor_args=(pool.config, self._recipe),
            batch_format="pyarrow",
            udf_modifying_row_count=False,
            **pool.options() | dict(self._actor_options),
        )


def build_processor(
    config: EngineConfig | Mapping[str, Any],
    preprocess: RowFunction | None = None,
    postprocess: RowFunction | None = None,
    *,
    concurrency: Concurrency = 1,
    task_type: Literal["generate", "embed"] = "generate",
    sampling_params: SamplingParams | Mapping[str, Any] | None = None,
    pooling_params: Mapping[str, Any] | None = None,
    postprocess_schema: pa.Schema | Mapping[str, pa.DataType] | None = None,
    prefix: str = "",
    batch_size: int | None = None,
    max_concurrent_batches: int | None = None,
    ray_remote_args: Mapping[str, Any] | None = None,
) -> Processor:
    """A stage that keeps each row's columns, and adds the model's result and `error`.

    `preprocess` makes a row's request: `prompt` or `messages`, and optionally `sampling_params` and
    `tools`. Without it those are the row's columns. `postprocess` returns more columns, whose types
    `postprocess_schema` may fix. `concurrency` counts engines, and may be (min, max).
    """
    if isinstance(config, Mapping):
        config = EngineConfig.read(config)
    if not isinstance(config, EngineConfig):
        raise TypeError(f"config must be a dict or an EngineConfig, not {type(config).__name__}")
    for name, function in ("preprocess", preprocess), ("postprocess", postprocess):
        if not (function is None or callable(function)):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    task = _task(task_type, sampling_params, pooling_params)
    recipe = Recipe(task, preprocess, postprocess, pa.schema(postprocess_schema or []), prefix)
    pool = Pool.plan(config, concurrency, batch_size, max_concurrent_batches)
    return Processor(pool, recipe, ray_remote_args or {})


def _as_arrow(block: pa.Table) -> pa.Table:
    return block


def _limit_cpus(options: ray.data.ExecutionOptions, cpus: float) -> None:
    """Ray Data would keep for its writer the CPU of which a shard has a part, and stall."""
    if cpus < options.resource_limits.cpu:
        options.resource_limits = options.resource_limits.copy(cpu=cpus)


def _task(task_type: str, sampling_params: object, pooling_params: object) -> Task:
    try:
        if task_type == "generate" and pooling_params is None:
            return Generate(sampling_params)
        if task_type == "embed" and sampling_params is None:
            return Embed(pooling_params)
    except RowError as error:
        raise ValueError(str(error)) from None
    raise ValueError(
        'task_type is "generate", which takes sampling_params, or "embed", which takes '
        f"pooling_params; {task_type!r} was given with other arguments"
    )
