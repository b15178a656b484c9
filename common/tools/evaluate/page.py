"""A review as one HTML file, which runs no script and loads nothing."""

import base64
import io
from pathlib import Path

from PIL import Image

from ...data import Images
from ...system.errors import printable
from ..fit.doubtful import Doubts
from .tables import Review, Table, shown

THUMBNAIL = 160


def picture(images: Images, row: int) -> str:
    pixels = images.read([row], THUMBNAIL)[0].permute(1, 2, 0).numpy()
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def render(
    found: Review, images: Images, classes: list[str], title: str, subtitle: str, doubts: Doubts | None = None
) -> str:
    from jinja2 import Environment

    tables = found.tables
    totals = found.counts.sum(1).tolist()
    cells = [(true, said, int(found.counts[true, said])) for true, said in found.counts.nonzero().tolist()]
    labels = [name if len(name) <= 24 else f"{name[:23]}…" for name in classes]
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["shown"] = shown
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    page = template.render(
        title=title,
        subtitle=subtitle,
        tables=tables,
        by_class=Table(
            tables["classes"].header, sorted(tables["classes"].rows, key=lambda row: row[2] if row[1] else 101)
        ),
        confused=Table(tables["confusion"].header, [row for row in tables["confusion"].rows if row[0] != row[1]][:20]),
        mistakes=zip(tables["mistakes"].rows, (picture(images, row) for row in found.mistakes)),
        doubts=doubts,
        doubtful=doubts and zip(doubts.rows, (picture(doubts.images, row) for row in range(len(doubts.images)))),
        classes=classes,
        labels=labels,
        cells=[(true, said, count, count / totals[true]) for true, said, count in cells],
        side=max(14, min(56, 560 // len(classes))),
        margin=16 + 7 * max(map(len, labels)),
    )
    return printable(page)
