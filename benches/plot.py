"""Draws docs/performance.svg from the first table of docs/performance.md."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

PAGE_PATH = Path(__file__).parent.parent / "docs" / "performance.md"

table = next(block for block in PAGE_PATH.read_text().split("\n\n") if block.startswith("|"))
rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]
labels = [f"{workload}\nvs. {baseline.replace('`', '')}" for workload, _, baseline, *_ in rows]
ratios = [float(row[4]) for row in rows]

rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rowferry", "font.size": 9})
figure = Figure(figsize=(8, 0.8 + 0.42 * len(rows)), layout="constrained")
axes = figure.subplots()
axes.bar_label(axes.barh(labels, ratios, color="#3572a5"), fmt="%.2f", padding=3)
axes.axvline(1, color="black", linewidth=0.8)
axes.axvline(2, color="grey", linewidth=0.8, linestyle="--")
axes.invert_yaxis()
axes.margins(x=0.08, y=0.02)
axes.set_xlabel("rowferry's throughput relative to the baseline")
figure.savefig(PAGE_PATH.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
