"""result.json: reading it, and showing its metrics. This needs no torch."""

from pathlib import Path
from typing import Any

from .errors import UserError
from .files import read_json

FORMAT = 1
Record = dict[str, Any]
Metrics = dict[str, Any]


def read_record(path: Path) -> Record:
    try:
        record = read_json(path)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error})") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UserError(f"{path} is not a langguide record")
    if record["format"] > FORMAT:
        raise UserError(f"{path} has format {record['format']}, newer than this version reads: upgrade langguide")
    shape = {"experiment": str, "config": dict, "metrics": dict, "env": dict}
    if not all(isinstance(record.get(key), kind) for key, kind in shape.items()):
        raise UserError(f"{path} is not a langguide record")
    return record


def metric_lines(metrics: dict[str, Any], indent: str = "  ") -> list[str]:
    lines = []
    for name, value in metrics.items():
        if isinstance(value, dict):
            lines += [f"{indent}{name}", *metric_lines(value, indent + "  ")]
        elif isinstance(value, list):
            lines += [f"{indent}{name}", *(indent + "".join(f"{cell:8.2f}" for cell in row) for row in value)]
        else:
            lines.append(f"{indent + name:<28} {value:{'6.2f' if isinstance(value, float) else '6'}}")
    return lines
