"""`rpgrad reproduce --out DIR`"""

import argparse

from rpgrad.cli.arguments import add_seed_flag, get_provided_flags, parse_user_path
from rpgrad.cli.output import CommandOutput


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=parse_user_path,
        required=True,
        help="the output directory for the data, figures and page",
    )
    parser.add_argument("--runs", metavar="N", type=int, help="the number of runs of each method; 30 by default")
    parser.add_argument("--scale", metavar="X", type=float, help="the fraction of the iterations to run")
    add_seed_flag(parser)
    parser.add_argument(
        "--only",
        metavar="PART",
        nargs="+",
        help="any of literal, changed, default, theorems, remark and saddle; the other parts are read from DIR",
    )


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.paper.reproduce import RESULTS_FILE, reproduce

    keywords = get_provided_flags(arguments, "runs", "scale", "seed", "only")
    claims = reproduce(arguments.out, callback=lambda part: print(f"Running the part {part!r}"), **keywords)
    page_path = str(arguments.out / RESULTS_FILE)
    lines = [f"{claim.verdict:4}  {claim.source}: {claim.claim}\n      {claim.measured}" for claim in claims]
    data = {"out": str(arguments.out), "page": page_path, "claims": [claim._asdict() for claim in claims]}
    return CommandOutput(data, "\n".join([*lines, f"The figures are in {page_path}"]))
