"""The description of an exported program's inputs."""

from typing import Any

from recsys_tools.data.schema import Schema

_VERSION = 1


def describe_inputs(schema: Schema) -> dict[str, Any]:
    """The program takes each input as a keyword. One with no columns is left out."""
    inputs: dict[str, dict[str, Any]] = {
        "numbers": {
            "dtype": "float64",
            "shape": ["batch", len(schema.dense)],
            "columns": schema.dense,
            "values": "As they are in a file, not scaled. NaN is a missing one.",
        },
        "ids": {
            "dtype": "uint8",
            "shape": ["batch", len(schema.categorical), "bytes"],
            "columns": schema.categorical,
            "values": "Each id's UTF-8 text, padded with zeros. Empty text is a missing one. For a "
            "column that is among the numbers too, the text counts only where the number is NaN.",
        },
        "lists": {
            "dtype": "uint8",
            "shape": ["batch", len(schema.multi_hot), "items", "bytes"],
            "columns": schema.multi_hot,
            "separators": schema.separators,
            "values": "Each item as an id. Empty items pad a list, and do not count.",
        },
    }
    return {
        "format_version": _VERSION,
        "inputs": {name: each for name, each in inputs.items() if each["columns"]},
        "spelling": "As in a file. The program raises an error for an id such as 2.6E+02 or 1,234, "
        "and for a number that is given only as text.",
        "keep_case": schema.keep_case,
        "columns_that_keep_case": list(filter(schema.keeps_case, schema.sparse)),
        "output": {"dtype": "float32", "shape": ["batch"], "probability_of": str(schema.label)},
    }
