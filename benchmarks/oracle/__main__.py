"""Crosses ways of writing a model with faults, and compares each guarded run with a reference built by hand.

The reference is an unguarded run, with room, on the batches collated from the good samples. A case is named
layout/source/step/fault/phase, and gets one of three verdicts:

exact     The weights, the module's state and the scores are the reference's, and no good sample is listed as certain.
fallback  The run said that it gave something up, and did just that: it raised the original error, left whole batches
          out, gave a NaN score, or trained on micro-batches of a loss that does not add up.
WRONG     Anything else.

The exit status is 1 if a case is wrong, or falls back where it must be exact.
"""

import argparse
import gc
import multiprocessing
import sys
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.oracle.cases import cases, sample
from benchmarks.oracle.data import FAULTS, SOURCES
from benchmarks.oracle.verdicts import FALLBACK, VERDICTS, WRONG, Result, judge_all
from benchmarks.tables import append, table
from benchmarks.tasks import quieten


def counts(results: Sequence[Result]) -> str:
    """Return a Markdown table of the verdicts by source and fault."""
    groups = {(source, fault): Counter[str]() for source in SOURCES for fault in FAULTS}
    for case, verdict, _ in results:
        groups[case.source, case.fault][verdict] += 1
    groups["all", "all"] = Counter(result.verdict for result in results)
    body = [[*key, *(str(group[verdict]) for verdict in VERDICTS)] for key, group in groups.items() if group]
    return table(["Source", "Fault", *VERDICTS], body)


def failures(results: Sequence[Result]) -> list[str]:
    """Return a line for each case that is wrong, or that fell back where it must be exact."""
    return [
        f"{verdict} {case.name}: {reason}"
        for case, verdict, reason in results
        if verdict == WRONG or (verdict == FALLBACK and case.must_be_exact)
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.oracle", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["*"], help="only these cases; patterns such as '*/map/*/val' work")
    parser.add_argument("--sample", type=int, help="run only so many, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="of that draw")
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=1, help="2 for DDP")
    parser.add_argument("--results", type=Path, help="a CSV file to which a row is added for each case")
    args = parser.parse_args(arguments)
    chosen = [case for case in cases(args.ranks) if any(fnmatchcase(case.name, name) for name in args.names)]
    if not chosen:
        parser.error("no case has such a name")
    results = []
    for result in judge_all(sample(chosen, args.sample, args.seed) if args.sample else chosen, args.ranks):
        results.append(result)
        if args.results:
            verdict = {"ranks": str(args.ranks), "verdict": result.verdict, "reason": result.reason}
            append(args.results, result.case._asdict() | verdict)
    failed = failures(results)
    print(*failed, counts(results), sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    quieten()
    multiprocessing.set_forkserver_preload(["benchmarks.oracle.runs", "torch._dynamo"])
    gc.freeze()  # spares each collection the objects that imports leave behind
    sys.exit(main())
