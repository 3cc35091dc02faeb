"""Check the guarantees on many random models, and count what comes of them.

Run ``python -m tests.guarantees 5000``. ``python -m tests.guarantees --show 17`` prints one
model, and checks it with a traceback.
"""

import argparse
import os
import re
import time
from collections import Counter

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from tests.guarantees.checking import check
from tests.guarantees.random_models import random_model


def count(seeds):
    """Print each failure as it comes, and then the counts. Return the number of failures."""
    outcomes, warned, started = Counter(), Counter(), time.process_time()
    for seed in seeds:
        _, case = random_model(seed)
        try:
            verdict = check(case)
        except Exception as error:
            outcomes["failed"] += 1
            message = " ".join(str(error).split())[:300]
            print(f"seed {seed}: {type(error).__name__}: {message}", flush=True)
            continue
        outcomes[verdict.outcome] += 1
        kinds = {re.sub(r"'[^']*'|\d[\d.]*", "…", text)[:80] for text in verdict.warnings}
        warned.update(["warned", *(f"warned: {kind}" for kind in kinds)] if kinds else [])
    each = 1000 * (time.process_time() - started) / len(seeds)
    print(f"{len(seeds)} models, {each:.0f} ms of processor time each")
    for name, number in sorted(({"failed": 0, "warned": 0} | outcomes | warned).items()):
        print(f"{number:6}  {name}")
    return outcomes["failed"]


def main():
    parser = argparse.ArgumentParser("python -m tests.guarantees", description=__doc__)
    parser.add_argument("examples", type=int, nargs="?", default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", type=int, metavar="SEED")
    arguments = parser.parse_args()
    if arguments.show is None:
        raise SystemExit(count(range(arguments.first, arguments.first + arguments.examples)) > 0)
    draft, case = random_model(arguments.show)
    shapes = {name: x.shape for name, x in (case.X | {"y": case.y}).items()}
    print(draft.description, case.facts, f"{shapes} in batches of {case.batch_size}", sep="\n")
    print(check(case))


if __name__ == "__main__":
    main()
