"""`hocket check`."""

import argparse
from typing import TYPE_CHECKING

from hocket.actors.hosts.host import load_host
from hocket.actors.tasks import off_loop
from hocket.check.trials import Trial, Trials, check_settings
from hocket.cli.flags import engine_config
from hocket.cli.terminal import note, plain, show, started
from hocket.engine.resolve import resolve_config

if TYPE_CHECKING:
    from hocket.check.reference import Reference

_ROW = "{:<9}{:<8}{:>13}{:>9}{:>13}{:>9}  {}\n"


async def check(arguments: argparse.Namespace) -> int:
    config = engine_config(arguments)
    check_settings(config)
    # These import torch. Once it is here, describing a hosted model needs no process of its own.
    from hocket.check.original import Original
    from hocket.check.reference import Reference

    resolved = await off_loop(resolve_config, config)  # Its refusals say more than transformers'.
    assert resolved.model is not None
    if resolved.model.source or resolved.model.encoder_only:
        raise ValueError(f"check compares only decoders, and {config.model} has an encoder")
    original = Original(config, resolved.checkpoint, resolved.model)
    await off_loop(original.check_memory)
    trials = []
    async with (await load_host(config)).connected():  # One Ray serves every engine.
        async for trial in Trials(resolved.config, started).run():
            trials.append(trial)
            if not trial.skipped:
                note(f"Ran {trial.path}, {'with' if trial.graphs else 'without'} graphs")
    results = [result for trial in trials for result in trial.results]
    dtype = next((trial.dtype for trial in trials if trial.results), None)
    if dtype is None:
        raise ValueError(f"{config.model} gave no reply: {trials[0].failure}")
    note("Running transformers")
    reference = await off_loop(Reference, original, dtype, config.kv_cache_dtype, results)

    title = f"Logprobs in {dtype}, against transformers' in float32"
    if quantisation := resolved.model.quantisation:
        title += f", on the dequantised values of the {quantisation.name} weights"
    show(f"{title}\n")
    show(
        _ROW.format("path", "graphs", "median error", "allowed", "worst error", "allowed", "result")
    )
    passed = [_report(trial, reference) for trial in trials]
    return 0 if all(passed) else 1


def _report(trial: Trial, reference: "Reference") -> bool:
    figures = ["-"] * 4
    failure = trial.failure
    if trial.results:
        verdict = reference.judge(trial.results)
        found = verdict.found
        allowed = verdict.allowed
        figures = [f"{x:.2g}" for x in (found.median, allowed.median, found.worst, allowed.worst)]
        if not verdict.passed:
            failure = "a mismatch"
    if failure:
        outcome = f"FAILED: {plain(failure)}"
    else:
        outcome = f"skipped: {trial.skipped}" if trial.skipped else "ok"
    show(_ROW.format(trial.path, "on" if trial.graphs else "off", *figures, outcome))
    return not failure
