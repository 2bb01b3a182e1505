"""Times processes, and compares programs in paired runs."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

Command = Sequence[str | int | Path]


class BenchmarkError(Exception):
    """A run failed or produced a wrong result, so its measurement is invalid."""


def check_equal(description: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise BenchmarkError(f"{description}: got {actual!r}, expected {expected!r}")


@dataclass(frozen=True)
class Sample:
    seconds: float
    peak_mb: float = 0
    cpu_seconds: float = 0

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(self.seconds + other.seconds, max(self.peak_mb, other.peak_mb))


class Process:
    """A child process that writes to temporary files, so it never blocks on a pipe. Exiting `with` kills it."""

    def __init__(self, command: Command, env: Mapping[str, str] | None = None) -> None:
        self.arguments = [str(argument) for argument in command]
        self.stdout = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self.start_time = time.monotonic()
        self.child = subprocess.Popen(
            self.arguments,
            stdin=subprocess.DEVNULL,
            stdout=self.stdout,
            stderr=self.stderr,
            env={**os.environ, **(env or {})},
        )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()
        self.child.wait()
        self.stdout.close()
        self.stderr.close()

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def is_running(self) -> bool:
        # WNOWAIT does not reap the child, because `wait_for_exit` needs its resource usage.
        return os.waitid(os.P_PID, self.child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    def wait_until(self, condition: Callable[[], bool], poll_interval: float) -> None:
        while not condition():
            if not self.is_running():
                raise self.build_error("exited before the awaited condition was true")
            time.sleep(poll_interval)

    def wait_for_exit(self, expected_status: int = 0) -> Sample:
        _, raw_status, usage = os.wait4(self.child.pid, 0)
        seconds = self.get_elapsed_seconds()
        self.child.returncode = os.waitstatus_to_exitcode(raw_status)
        if self.child.returncode != expected_status:
            raise self.build_error(f"exited with status {self.child.returncode}, expected {expected_status}")
        return Sample(seconds, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime)

    def read_stdout(self) -> str:
        descriptor = self.stdout.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode().strip()

    def build_error(self, description: str) -> BenchmarkError:
        descriptor = self.stderr.fileno()
        stderr_tail = os.pread(descriptor, 2000, max(0, os.fstat(descriptor).st_size - 2000))
        return BenchmarkError(f"{' '.join(self.arguments)} {description}:\n{stderr_tail.decode(errors='replace')}")


def run_timed(command: Command, expected_status: int = 0, env: Mapping[str, str] | None = None) -> tuple[Sample, str]:
    """Runs a command until it exits. Returns its resource usage and its stdout."""
    with Process(command, env) as process:
        return process.wait_for_exit(expected_status), process.read_stdout()


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)), "|", flush=True)


def compare_programs(
    row_count: int, round_count: int, programs: Mapping[str, Callable[[], Sample]], max_rate: float = 0
) -> None:
    """Prints medians. A ratio is the first program's rate divided by another's in the same round, or by `max_rate`."""
    names = list(programs)
    samples_by_name: dict[str, list[Sample]] = {name: [] for name in names}
    if round_count > 1:
        # Warm-up: a server's first load page-faults its buffer pool, which would penalize the first program.
        programs[names[0]]()
    for round_index in range(round_count):
        # Rotates the order, so that no program always follows the same one and flushes its dirty pages.
        offset = round_index % len(names)
        for name in names[offset:] + names[:offset]:
            sample = programs[name]()
            samples_by_name[name].append(sample)
            print(f"  {name}: {sample.seconds:.2f} s", file=sys.stderr)

    reference_samples = samples_by_name[names[0]]
    table = []
    for name, samples in samples_by_name.items():
        rates = [row_count / sample.seconds for sample in samples]
        rate_range = f"{min(rates):,.0f} to {max(rates):,.0f}"
        peak_mb = max(sample.peak_mb for sample in samples)
        pairs = zip(samples, reference_samples, strict=True)
        ratio = median(sample.seconds / reference.seconds for sample, reference in pairs)
        table.append([name, f"{median(rates):,.0f}", rate_range, f"{peak_mb:.0f}", f"{ratio:.2f}"])
    if max_rate:
        reference_rate = median(row_count / sample.seconds for sample in reference_samples)
        table.append(["API limit", f"{max_rate:,.0f}", "", "", f"{reference_rate / max_rate:.2f}"])
    print_table([f"{row_count:,} rows", "Rows/s", "Range", "Peak MB", "First / this"], table)
