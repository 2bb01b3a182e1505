"""Compares the `php` filter with PHP's own `unserialize` and `json_encode`."""

import json
from collections.abc import Callable
from functools import partial
from random import Random

from .context import BASELINES_DIRECTORY, Context, Scenario
from .measure import Command, Sample, check_equal, compare_programs, run_timed

DISTINCT_VALUES = 1000
WORDS = ["order", "status", "https://example.com/shop", "café", "the", "widget", "thumbnail", "2020-05-05", "of"]


def serialize_php(value: object) -> str:
    match value:
        case bool():
            return f"b:{value:d};"
        case int():
            return f"i:{value};"
        case float():
            return f"d:{value};"
        case str():
            return f's:{len(value.encode())}:"{value}";'
        case list():
            return serialize_php(dict(enumerate(value)))
        case dict():
            members = "".join(serialize_php(key) + serialize_php(member) for key, member in value.items())
            return f"a:{len(value)}:{{{members}}}"
    return "N;"


def generate_words(random: Random, count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def generate_preferences(random: Random) -> object:
    return {"lang": "fr", "score": random.randrange(1000)}


def generate_product(random: Random) -> object:
    sizes = {
        name: {"file": f"{random.getrandbits(40):x}.jpg", "width": random.randrange(2000), "crop": name == "thumbnail"}
        for name in ("thumbnail", "medium", "large")
    }
    return {
        "title": generate_words(random, 4),
        "price": random.randrange(100_000) / 100,
        "tags": [generate_words(random, 1) for _ in range(5)],
        "sizes": sizes,
        "parent": None,
    }


def generate_page(random: Random) -> object:
    return [
        {"html": f'<p class="body">{generate_words(random, 40)}</p>\n', "product": generate_product(random)}
        for _ in range(10)
    ]


def run_self_timed(command: Command) -> Sample:
    """Runs a command that prints its own duration in seconds."""
    sample, seconds = run_timed(command)
    return Sample(float(seconds), sample.peak_mb)


def compare_decoders(context: Context, generate_value: Callable[[Random], object], row_count: int) -> None:
    random = Random(1)
    values = [generate_value(random) for _ in range(DISTINCT_VALUES)]
    serialized = [serialize_php(value).encode() for value in values]
    file = context.work_directory / "values.hex"
    file.write_text("".join(f"{value.hex()}\n" for value in serialized))
    print(f"Values of {sum(map(len, serialized)) // len(serialized):,} bytes\n")

    commands: dict[str, Command] = {"rowferry": ["php-decode", file]}
    if context.include_baselines:
        commands["PHP"] = ["php", "-n", BASELINES_DIRECTORY / "php_decode.php", file]
    for name, command in commands.items():
        _, output = run_timed(command)
        decoded_values = [json.loads(line) for line in output.splitlines()]
        check_equal(f"the JSON from {name} equals the input values", decoded_values == values, True)
    pass_count = max(1, row_count // DISTINCT_VALUES)
    programs = {name: partial(run_self_timed, [*command, pass_count]) for name, command in commands.items()}
    compare_programs(pass_count * DISTINCT_VALUES, context.round_count, programs)


def measure_small_values(context: Context) -> None:
    """decoding a serialized map of two members"""
    compare_decoders(context, generate_preferences, context.row_count * 5)


def measure_medium_values(context: Context) -> None:
    """a product, with nested lists and maps"""
    compare_decoders(context, generate_product, context.row_count // 2)


def measure_large_values(context: Context) -> None:
    """ten products, each with a paragraph of HTML"""
    compare_decoders(context, generate_page, context.row_count // 40)


SCENARIOS: dict[str, Scenario] = {
    "php-small": measure_small_values,
    "php-medium": measure_medium_values,
    "php-large": measure_large_values,
}
