"""Draws the pictures in docs/. It needs matplotlib.

plot split RESULTS.jsonl OUT.png   from what `link` prints
plot trace TRACE.json OUT.png      a stretch from the middle of a trace's longest step
"""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

COLOURS = {"A": "#2a6fb0", "B": "#d9822b"}


def split(text: str) -> None:
    rows = [json.loads(line) for line in text.splitlines()]
    _, panels = pyplot.subplots(1, 2, figsize=(9, 3.2), sharey=True)
    for panel, link in zip(panels, ["1gbit", "unshaped"], strict=True):
        for mode, colour in zip(["auto", "on"], COLOURS.values(), strict=True):
            for kind, style in ("prefill", "o-"), ("decode", "s--"):
                found = [row for row in rows if (row["link"], row["kind"]) == (link, kind)]
                points = [row["rows"] for row in found], [row[mode] for row in found]
                panel.plot(*points, style, color=colour, markersize=4, label=f"{mode}, {kind}")
        panel.axhline(1, color="grey", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.set(
            title="1 Gbit/s" if link == "1gbit" else "Unshaped",
            xlabel="Prompt tokens, or decoding sequences",
        )
    panels[0].set_ylabel('Speed-up over "off"')
    panels[1].legend(frameon=False, fontsize=8)


def trace(text: str) -> None:
    events = json.loads(text)["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    spans = [e for e in events if e["ph"] == "X" and names[e["pid"], None].startswith("shard")]
    step = max(spans, key=lambda span: span["dur"])
    start = step["ts"] + step["dur"] / 2
    width = step["dur"] / 8
    lanes = {
        f"{names[pid, None]}: {name}": tid
        for (pid, tid), name in names.items()
        if tid and name[-1] in COLOURS
    }
    order = sorted(lanes, key=lambda lane: (lane[:8], lane[-1], "collectives" in lane))
    _, panel = pyplot.subplots(figsize=(9, 2.8))
    for height, lane in enumerate(order):
        bars = [((s["ts"] - start) / 1e3, s["dur"] / 1e3) for s in spans if s["tid"] == lanes[lane]]
        alpha = 0.35 if "collectives" in lane else 1
        panel.broken_barh(
            bars, (height - 0.4, 0.8), color=COLOURS[lane[-1]], alpha=alpha, linewidth=0
        )
    panel.set(
        xlim=(0, width / 1e3), xlabel="Milliseconds", yticks=range(len(order)), yticklabels=order
    )
    panel.invert_yaxis()


KINDS = {"split": split, "trace": trace}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)


def run(arguments: argparse.Namespace) -> None:
    KINDS[arguments.kind](arguments.source.read_text())
    pyplot.savefig(arguments.target, dpi=130, bbox_inches="tight")
