import argparse
import json
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from procs.local.install import installed_servers
from procs.local.servers import Servers
from tests.benchmarks.commands import commands_round
from tests.benchmarks.extremes import extremes_round
from tests.benchmarks.full_size import full_size_round
from tests.benchmarks.imports import import_round
from tests.benchmarks.large_dump import large_dump_round
from tests.benchmarks.loads import loads_round
from tests.benchmarks.messages import SHAPES
from tests.benchmarks.migrations import migrations_round
from tests.benchmarks.publishing import publishing_round
from tests.benchmarks.starts import starts_round

SUITES = {
    "imports": import_round,
    "extremes": extremes_round,
    "loads": loads_round,
    "publishing": publishing_round,
    "commands": commands_round,
    "migrations": migrations_round,
    "starts": starts_round,
    "large-dump": large_dump_round,
    "full-size": full_size_round,
}


def parse_options():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description="Reports medians over the rounds.")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["imports", "loads", "extremes"])
    parser.add_argument("--records", type=int, default=200_000)
    parser.add_argument("--dump-records", type=int, default=50_000, help="for the suite `loads`")
    parser.add_argument("--dump-copies", type=int, default=28, help="of that, for the suite `large-dump`")
    parser.add_argument("--copies", type=int, default=68, help="of --records, for the suite `full-size`")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shape", choices=SHAPES, default="mixed")
    parser.add_argument("--live", action="store_true", help="publish during each import, not before it")
    parser.add_argument("--original", action="store_true", help="the original's tables and batch settings")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a service setting")
    parser.add_argument("--postgres", action="append", default=[], metavar="NAME=VALUE", help="its setting")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the generated loads for the next run")
    parser.add_argument("--json", type=Path, help="also write each round's figures to this file")
    return parser.parse_args()


def report(rounds):
    for case, figures in rounds[0].items():
        medians = {name: statistics.median(each[case][name] for each in rounds) for name in figures}
        text = "; ".join(f"{value:,.{2 if value < 20 else 0}f} {name}" for name, value in medians.items())
        print(f"  {case:<36}{text}", flush=True)


def main():
    options, results = parse_options(), {}
    with TemporaryDirectory(prefix="bench-") as name:
        options.keep = options.keep or Path(name)
        servers = Servers(installed_servers(print), Path(name, "servers"))
        servers.postgres.configuration |= dict(each.split("=") for each in options.postgres)
        with servers:
            for suite in options.suites:
                print(f"{suite}: median of {options.rounds}", flush=True)
                results[suite] = [SUITES[suite](servers, options) for _ in range(options.rounds)]
                report(results[suite])
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
