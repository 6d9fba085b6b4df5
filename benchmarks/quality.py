"""What each setting costs in accuracy, on real weights through the real cache.

The whole takes about twenty minutes of one core, so it can be run in parts, such as
`python -m benchmarks.quality 360M 8192 rq4_0`. Parts wait in build/quality/ until
`python -m benchmarks quality` has measured the rest and made the table.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import kvcache as kv
from benchmarks.harness import Table, peer
from kvcache import engine
from kvcache.cli import measure
from kvcache.engine import quality as trials
from kvcache.engine.quality import Setting

PARTS = Path(__file__).parent.parent / "build" / "quality"
BASELINE, LONG = "rq4_0", 32_768
MAIN = ["tq4+32:calibrated", "tq4:calibrated", "tq3:calibrated", BASELINE]
OTHERS = ["q8_0", "fp8", "rq5_0", "rq5_0:calibrated", "q8_0/tq4", "tq4+32", "tq4", "q4_0"]
RUNS = {
    ("135M", 2048): [*MAIN, *OTHERS],
    ("135M", 8192): MAIN,
    ("360M", 2048): MAIN,
    ("360M", 8192): MAIN,
}


def part(size: str, tokens: int, names: list[str]) -> dict[str, dict]:
    """By setting, all that has been measured of one model and length, which includes `names`."""
    PARTS.mkdir(parents=True, exist_ok=True)
    path, exact = (PARTS / f"{size}-{tokens}.{kind}" for kind in ("json", "npy"))
    results = json.loads(path.read_text()) if path.exists() else {}
    if names and set(names) <= results.keys():
        return results
    model, tokenizer = engine.load(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    if not (learnt := PARTS / f"{size}.calibration").exists():
        pieces = trials.calibration_pieces(tokenizer, trials.default_calibration_text(), None)
        model.calibrate(pieces).save(learnt)
    trial = trials.Trial(model, tokenizer.encode(trials.default_text())[:tokens])
    if not exact.exists():
        np.save(exact, trial.exact())
    for setting in (Setting.parse(name) for name in names if name not in results):
        result = trial.measure(setting, np.load(exact, "r"), kv.Calibration.load(learnt))
        row = {"setting": str(setting), "calibrated": setting.calibrated, "kl": result.kl}
        results[str(setting)] = row | {"top1": result.top1, "bits": setting.bits(model, LONG)}
        path.write_text(json.dumps(results))
        print(size, tokens, setting, result, file=sys.stderr)
    return results


def quality() -> Table:
    peer("tokenizers")
    parts = {run: part(*run, names) for run, names in RUNS.items()}
    shutil.rmtree(PARTS)
    table = Table(
        "Quality",
        "SmolLM2-Instruct (heads of 64) on the start of Python's language reference, as `kvcache "
        "measure` runs it. Each cell is the mean KL divergence from an f32 cache over up to 2,048 "
        "tokens of the second half, and its ratio to that of rq4_0, llama.cpp's 4-bit cache. "
        "Calibrations are learnt from four pieces of 512 tokens of argparse's source. `+32` is "
        f"`exact_recent`. Bits are all that a default cache of {LONG:,} tokens allocates. Top-1 "
        "and the plot are of the first run.",
        ["setting", "bits", "top-1", *(f"{size}, {tokens:,} tokens" for size, tokens in RUNS)],
    )
    first = next(iter(RUNS))
    rows = sorted((parts[first][name] for name in RUNS[first]), key=lambda row: row["kl"])
    for row in rows:
        cells = (_cell(results, row["setting"]) for results in parts.values())
        table.add(row["setting"], f"{row['bits']:.2f}", f"{row['top1']:.1%}", *cells)
    table.draw = lambda axes: measure.draw(axes, rows)
    return table


def _cell(results: dict[str, dict], name: str) -> str:
    if name not in results:
        return ""
    return f"{results[name]['kl']:#.2g}, {results[name]['kl'] / results[BASELINE]['kl']:.3f}×"


if __name__ == "__main__":
    part(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
