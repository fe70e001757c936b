"""Checks many random networks against the reference: python -m tests.kernels.sweep --seed S --count N"""

import argparse
import faulthandler
import os
import sys
import tempfile

from tests.kernels.checks import check_one_image, check_trace, check_training
from tests.kernels.random_cases import create_random_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first network; the others follow it")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    faulthandler.enable()
    failed = set()
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        case = create_random_case(seed)
        # A touched guard page ends the process, so the seed is shown first.
        print(f"seed {seed}", end=" ", flush=True)
        for check, options in (
            (check_trace, {}),
            (check_one_image, {}),
            (check_training, {"worker_count": arguments.workers}),
        ):
            try:
                check(case, guarded=True, **options)
            except Exception as error:
                failed.add(seed)
                print(f"\n  {case}\n  {check.__name__}: {type(error).__name__}: {error}", end="")
        print("" if seed in failed else "agrees")
    print(f"{len(failed)} of {arguments.count} networks failed", *sorted(failed))
    return bool(failed)


if __name__ == "__main__":
    # These kernels will never be needed again.
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        sys.exit(main())
