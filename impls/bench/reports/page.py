"""Render self-contained HTML pages. All text passes through `escape`."""

from collections.abc import Iterable
from html import escape

from ..harness.results import Report
from . import charts, speed, summary
from .caveats import list_caveats
from .formatting import Table

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; overflow-wrap: anywhere }
section, pre { overflow-x: auto }
pre { background: #f4f4f4; padding: 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #e4e4e4 }
th, td { white-space: nowrap }
.text { text-align: left }
p { color: #555; margin: .4rem 0 }
figure { margin: 2rem 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 32rem), 1fr)) }
.charts figure { margin: 1rem 0 }
.wrong { color: #b00020; font-weight: 600 }
svg { max-width: 100%; height: auto }
</style>"""


def render_document(title: str, fragments: Iterable[str]) -> str:
    head = [_HEAD, f"<title>{escape(title)}</title>", f"<h1>{escape(title)}</h1>"]
    return "\n".join([*head, *fragments, "</html>\n"])


def render_table(table: Table, anchor: str = "", url: str = "") -> str:
    """Return a section with the id `anchor`, whose title links to `url`."""

    def render_cell(tag: str, column: int, text: str) -> str:
        classes = "text" if column in table.text_columns else "number"
        classes += " wrong" if text.upper().startswith(("WRONG", "WORSE")) else ""
        return f'<{tag} class="{classes}">{escape(text)}</{tag}>'

    def render_row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(render_cell(tag, *cell) for cell in enumerate(cells))}</tr>"

    rows = [render_row("th", table.headings)] if any(table.headings) and table.rows else []
    rows += [render_row("td", cells) for cells in table.rows]
    notes = "".join(f"<p>{escape(note)}</p>" for note in table.notes)
    title = f'<a href="{escape(url)}">{escape(table.title)}</a>' if url else escape(table.title)
    start_tag = f'<section id="{escape(anchor)}">' if anchor else "<section>"
    return f"{start_tag}<h2>{title}</h2><table>{''.join(rows)}</table>{notes}</section>"


def render_report_page(report: Report) -> str:
    fragments = [f"<p>{escape(caveat)}</p>" for caveat in list_caveats(report)]
    if verdict := summary.format_verdict(report):
        fragments.append(f"<pre>{escape(verdict)}</pre>")
    if report.sizes:
        fragments.append(f"<figure>{charts.render_speed_chart(report)}</figure>")
    if report.accuracy:
        fragments.append(f"<figure>{charts.render_error_chart(report)}</figure>")
    comparisons = summary.drop_framework_only(report.comparisons + report.sizes)
    winners = speed.tabulate_winners(comparisons)
    tables = [
        winners,
        *(table for table in summary.tabulate_summaries(report) if table.title != winners.title),
        *map(speed.tabulate_comparison, report.comparisons),
        summary.tabulate_machine(report),
    ]
    fragments += [render_table(table) for table in tables if table.rows]
    return render_document("Softmax implementations compared", fragments)
