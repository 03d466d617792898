"""`python -m benchmarks [NAME]...` runs benchmarks and prints a Markdown table for each."""

import importlib
import tempfile
import time
import traceback
from pathlib import Path

import click

from benchmarks.harness import Comparison, create_context, get_file_system_type

BENCHMARK_NAMES = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)
TEMPORARY_DIRECTORY = Path(tempfile.gettempdir())
DIRECTORY_TYPE = click.Path(file_okay=False, resolve_path=True, path_type=Path)
TABLE_HEADER = "| Work | Compared with | `wtt` | Baseline | Ratio | Target |\n" + "|---" * 6 + "|"


def format_value(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:,.0f} {unit}".strip()
    return f"{value:.{3 if value < 1 else 2 if value < 10 else 1}f} s"


def format_row(row: Comparison, file_system: str | None) -> str:
    if row.max_ratio:
        ratio, target = f"{row.value / row.baseline_value:.2f} of it", f"at most {row.max_ratio:g}"
        is_met = row.value <= row.baseline_value * row.max_ratio
    else:
        speedup = row.baseline_value / row.value if row.value else float("inf")
        ratio = f"{speedup:.1f}x" if speedup >= 1 else f"{speedup:.2f}x"
        target = f"{row.min_speedup:g}x" if row.min_speedup else ""
        is_met = speedup >= (row.min_speedup or 0)
    cells = [
        f"{row.name}, {file_system}" if file_system else row.name,
        row.baseline_name,
        format_value(row.value, row.unit),
        format_value(row.baseline_value, row.unit),
        ratio,
        target if is_met else f"**{target}: missed**",
    ]
    return f"| {' | '.join(cells)} |"


def select_directories(module, directories):
    """Return the directories on the file systems that `module` asks for, or else the first."""
    file_systems = getattr(module, "FILE_SYSTEMS", ())
    matches = [path for path in directories if get_file_system_type(path) in file_systems]
    return matches or directories[:1]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(BENCHMARK_NAMES))
@click.option(
    "--on",
    "directories",
    type=DIRECTORY_TYPE,
    multiple=True,
    default=[TEMPORARY_DIRECTORY],
    help="A directory on a file system to measure. Most benchmarks use only the first.",
)
@click.option(
    "--cache",
    "cache_directory",
    type=DIRECTORY_TYPE,
    default=TEMPORARY_DIRECTORY / "wtt-benchmark-cache",
    help="Where downloaded fixtures and peers are kept.",
)
@click.option("--repeats", "repeat_count", default=3, help="Runs of each slow command.")
@click.option("--smoke", "is_smoke_test", is_flag=True, help="Run once, on small inputs.")
def run_benchmarks(names, directories, cache_directory, repeat_count, is_smoke_test):
    failed_names = []
    for name in names or BENCHMARK_NAMES:
        start_time = time.monotonic()
        click.echo(f"\n### {name}\n\n{TABLE_HEADER}")
        try:
            module = importlib.import_module(f"benchmarks.bench_{name}")
            selected_directories = select_directories(module, directories)
            for directory in selected_directories:
                arguments = (directory, cache_directory, repeat_count, is_smoke_test)
                with create_context(*arguments) as context:
                    label = context.file_system if len(selected_directories) > 1 else None
                    for row in module.run_benchmark(context):
                        click.echo(format_row(row, label))
        except Exception:
            traceback.print_exc()
            failed_names.append(name)
        click.echo(f"{name} took {time.monotonic() - start_time:.0f} s.", err=True)
    if failed_names:
        raise click.ClickException(f"These benchmarks failed: {', '.join(failed_names)}.")


run_benchmarks()
