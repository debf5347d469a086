"""Times schedules on paced devices, at the catalogue's rates. Every figure is simulated."""

import argparse

from benchmarks.paced import predictions, slowdown, speeds
from benchmarks.paced.cases import CASES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speeds", "predictions", "slowdown"])
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="by their place in the table")
    parser.add_argument("--samples", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--timelines", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="for the varied plans")
    options = parser.parse_args()
    if options.what == "speeds":
        speeds.report([CASES[index] for index in options.cases], options.samples, options.timelines)
    elif options.what == "slowdown":
        slowdown.report([CASES[index] for index in options.cases], options.samples)
    else:
        predictions.report(options.seed)


if __name__ == "__main__":
    main()
