"""Which of other engines' past faults the oracle finds.

Releases are installed in a temporary folder, beside the packages of .ci/peers.txt and .ci/vllm.txt.
Name a folder in KVCACHE_HISTORY to keep them and their reports. The work can then be done in parts,
as by `python -m benchmarks.history vllm==0.17.1`. Delete its `reports` when the oracle changes.
"""

import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Table
from benchmarks.past_faults import FAULTS, Fault
from kvcache.conformance import Finding, Report
from tests.integration import vllm_install

MISSES = """\
Why it misses:

- 503's fault is in no release.
- 3854 is hidden by [faults that are still open](findings.md#openvino-genai), which end most \
examples early."""


class Release:
    """One version of an engine, in a folder of its own."""

    def __init__(self, home: Path, engine: str, version: str) -> None:
        self._home, self._engine, self._version = home, engine, version
        self._folder = home / "releases" / f"{engine}-{version}"

    def check(self, target: str) -> Report:
        return self._call("default_run", target)

    def passes(self, target: str, finding: Finding) -> bool:
        return self._call("passes", target, finding.setup, finding.operations)

    def _call(self, *call):
        """Call a function of `past_run` in a process that has this release, only once."""
        name = hashlib.sha256(repr(call).encode()).hexdigest()[:16]
        path = self._home / "reports" / f"{self._folder.name}-{name}"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._python("-m", "benchmarks.past_run", path, input=pickle.dumps(call), check=True)
        return pickle.loads(path.read_bytes())

    def _python(self, *arguments, **options) -> subprocess.CompletedProcess:
        if not self._folder.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", self._folder, *self._requirements()], check=True)
        paths = [vllm_install.ROOT, self._folder]
        paths += [vllm_install.FOLDER] if self._engine == "vllm" else []
        settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONHASHSEED": "0"}
        settings |= vllm_install.SETTINGS | {"VLLM_LOGGING_LEVEL": "ERROR"}
        return subprocess.run([sys.executable, *arguments], env=os.environ | settings, **options)

    def _requirements(self) -> list[str]:
        """The release, and what it needs in another version than today's."""
        engine, version = self._engine, self._version
        others = []
        if engine == "openvino-genai":
            others = [f"openvino=={version.removesuffix('.0')}", f"openvino-tokenizers=={version}"]
        elif engine == "vllm":
            others = ["openai-harmony==0.0.8", "partial-json-parser==0.2.1.1.post7"]
        elif engine == "transformers":
            others = ["huggingface-hub==1.31.0", *["tokenizers==0.22.2"] * (version == "5.14.1")]
        return [f"{engine}=={version}", *others]


class Verdict(NamedTuple):
    """The table's cells."""

    found: str
    clean: str
    is_found: bool = False


def verdict(home: Path, fault: Fault) -> Verdict:
    old, fixed = (Release(home, fault.engine, version) for version in (fault.old, fault.fixed))
    left = filter(fault.fits, fixed.check(fault.target).findings)
    clean = "yes" if all(old.passes(fault.target, each) for each in left) else "**no**"
    for finding in filter(fault.fits, old.check(fault.target).findings):
        if fixed.passes(fault.target, finding):
            return Verdict(
                f"`{finding.rule}`, in {len(finding.operations)} operations", clean, True
            )
    return Verdict("**no**", clean)


def history() -> Table:
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(os.environ.get("KVCACHE_HISTORY", temporary))
        verdicts = [verdict(home, fault) for fault in FAULTS]
    found = sum(each.is_found for each in verdicts)
    table = Table(
        "Past faults that the oracle finds",
        f"The default run finds {found} of these {len(FAULTS)} ({found / len(FAULTS):.0%}). A "
        "finding counts if its operations pass on the first fixed release and "
        "[fit the report](../benchmarks/past_faults.py), as a model read it. A release is clean if "
        "no finding of its own default run both fits and fails on the old one. "
        "[The adapters](../benchmarks/past_adapters) have no hints, and drive vLLM's old "
        "schedulers without offloading or hashes of partial blocks."
        "\n\nThe list is no random sample: it favours what an adapter can drive. The oracle was "
        "improved with these faults known, so expect a lower share of new ones. The list was fixed "
        "beforehand, but the rule for clean, and what fits 738, 3489, 3854 and 45357, were settled "
        "with results in hand."
        f"\n\n{MISSES}",
        ["engine", "fault", "release", "found", "fixed in", "clean there"],
    )
    for fault, each in zip(FAULTS, verdicts, strict=True):
        link = f"[{fault.report.rpartition('/')[2]}]({fault.report}): {fault.summary}"
        table.add(fault.engine, link, fault.old, each.found, fault.fixed, each.clean)
    return table


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        name, _, wanted = argument.partition("==")
        release = Release(Path(os.environ["KVCACHE_HISTORY"]), name, wanted)
        faults = [f for f in FAULTS if f.engine == name and wanted in (f.old, f.fixed)]
        for each in {fault.target for fault in faults}:
            print(release.check(each))
