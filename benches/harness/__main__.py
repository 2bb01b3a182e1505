"""Runs the selected scenarios, and prints their results as Markdown tables."""

import argparse
import os
import platform
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from . import copy, database, dynamodb, edge_cases, estimate, php, queue, rate_limiting, register, scale, verify
from .context import Context, Scenario
from .measure import BenchmarkError

MODULES = [register, rate_limiting, scale, copy, database, dynamodb, php, verify, estimate, queue, edge_cases]
SCENARIOS: dict[str, Scenario] = {name: scenario for module in MODULES for name, scenario in module.SCENARIOS.items()}


def parse_positive_integer(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benches/run",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="scenarios:\n" + "\n".join(f"  {name:24}{scenario.__doc__}" for name, scenario in SCENARIOS.items()),
    )
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="a name, or its first word; default: register")
    parser.add_argument("--rows", type=parse_positive_integer, help="default: 2,000,000, and more for scale")
    parser.add_argument("--repeats", type=parse_positive_integer, default=3, help="runs of each program; default: 3")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the source data here for the next invocation")
    parser.add_argument("--no-peers", action="store_true", help="measure only rowferry, without the baselines")
    arguments = parser.parse_args()
    scenario_names = []
    for selector in arguments.scenarios or ["register"]:
        matches = [name for name in SCENARIOS if selector in (name, name.split("-")[0])]
        if not matches:
            parser.error(f"unknown scenario {selector}; --help lists the scenarios")
        scenario_names += matches
    arguments.scenarios = scenario_names
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # Raises KeyboardInterrupt on SIGTERM, so that `exit_stack` stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as exit_stack:
        work_directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="rowferry-bench-")))
        context = Context(
            exit_stack=exit_stack,
            work_directory=work_directory,
            data_directory=(arguments.keep or work_directory).resolve(),
            requested_row_count=arguments.rows,
            round_count=arguments.repeats,
            include_baselines=not arguments.no_peers,
        )
        print(f"{os.cpu_count()} cores, {platform.machine()}, {context.source.execute_sql('SELECT VERSION()')}")
        for name in arguments.scenarios:
            print(f"\n### {name}: {SCENARIOS[name].__doc__}\n", flush=True)
            SCENARIOS[name](context)


try:
    main()
except BenchmarkError as error:
    sys.exit(f"error: {error}")
except KeyboardInterrupt:
    sys.exit(130)
