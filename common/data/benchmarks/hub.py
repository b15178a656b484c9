"""The Hugging Face hub's parquet copies of datasets. Their images are unpacked once, into the cache."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from ...system.errors import UserError, note
from ...system.files import cache_dir, cached, digest, stamps
from .copies import OR_DOWNLOAD, folders_named, locate
from .download import install


def locate_parquet(root: Path, names: Sequence[str], split: str) -> Path | None:
    """The folder of shards. They do not say whose they are, so a folder on the way must go by one of `names`."""
    for folder in folders_named(root, names):
        if found := locate(folder, names, f"{split}-*.parquet"):
            return found
    return None


def download_parquet(target: Path, repo: str, subfolder: str, splits: Sequence[str]) -> Path:
    remedy = f"download the parquet files of https://huggingface.co/datasets/{repo} yourself into {target}"
    install(target, [f"{splits[0]}-*.parquet"], remedy, lambda scratch: snapshot(scratch, repo, subfolder, splits))
    return target


def snapshot(scratch: Path, repo: str, subfolder: str, splits: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    note(f"downloading {repo} from the Hugging Face hub")
    patterns = [f"{subfolder}/{split}-*.parquet" for split in splits]
    try:
        snapshot_download(repo, repo_type="dataset", allow_patterns=patterns, local_dir=scratch)
    except Exception as error:  # the hub's HTTP client has error types of its own
        raise OSError(f"{repo}: {error}") from None
    return scratch / subfolder


def unpacked() -> Path:
    """The folder that the records' paths start from."""
    return cache_dir() / "parquet"


def read_parquet(
    folder: Path, split: str, columns: Sequence[str], need_names: bool = True
) -> tuple[list[dict[str, Any]], list[str]]:
    """A split's records, and the class names if it has a `label` column and stores them.

    A record has `columns`, with numbered labels turned into their names, the `path` of its unpacked image and the
    `name` of the original file. Records come in the order of those names, where the copy kept them.
    """
    shards = sorted(folder.glob(f"{split}-*.parquet"))
    total = re.search(r"-of-(\d+)", shards[0].name) if shards else None
    if not shards or (total and int(total[1]) != len(shards)):
        raise UserError(
            f"{folder} holds {len(shards)} of the {f'{int(total[1])} ' if total else ''}files {split}-*.parquet: "
            f"add the rest. {OR_DOWNLOAD}"
        )
    key = digest(stamps(shards), columns)
    index = cached(f"parquet/{key}/index.json", lambda path: path.write_text(json.dumps(_unpack(shards, columns, key))))
    records, classes = json.loads(index.read_text())
    if need_names and "label" in columns and not classes:
        raise UserError(f"{shards[0]} does not name its classes: download the hub's own file")
    return records, classes


def _unpack(shards: list[Path], columns: Sequence[str], key: str) -> tuple[list[dict[str, Any]], list[str]]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    records: list[dict[str, Any]] = []
    for shard in shards:
        note(f"unpacking {shard.name}")
        try:
            file = ParquetFile(shard)
            if absent := {"image", *columns} - set(file.schema_arrow.names):
                raise UserError(f"{shard} lacks the columns {', '.join(sorted(absent))}: is it this dataset's file?")
            about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            names = {c: about.get("info", {}).get("features", {}).get(c, {}).get("names", []) for c in columns}
            for batch in file.iter_batches(64, columns=["image", *columns]):
                for row in batch.to_pylist():
                    path = f"{key}/{len(records)}"
                    (unpacked() / path).write_bytes(row["image"]["bytes"] or b"")
                    values = {c: names[c][row[c]] if names[c] else row[c] for c in columns}
                    records.append({**values, "path": path, "name": PureWindowsPath(row["image"]["path"] or "").name})
        except pyarrow.ArrowException as error:
            raise UserError(f"{shard} is damaged ({error}): download it again") from None
    records.sort(key=lambda record: record["name"])
    return [r | {"name": r["name"] or str(i)} for i, r in enumerate(records)], names.get("label", [])
