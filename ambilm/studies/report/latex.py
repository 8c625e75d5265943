"""The table of results, for a paper."""

import re

from ambilm.studies.report.tables import Table, TableCell
from ambilm.studies.study import Study


def table_latex(study: Study, table: Table, caption: str) -> str:
    """A float that shrinks to the width of the line if it must."""

    def entry(each: TableCell) -> str:
        return (rf"\textbf{{{_latex(each.number)}}}" if each.best else _latex(each.number)) + _latex(
            each.remark
        )

    def row(*cells: str) -> str:
        return " & ".join(cells) + r" \\"

    # A heading takes a line for its evaluation and one for its metric.
    headings = (r"\shortstack[r]{" + _latex(each).replace(": ", r" \\ ") + "}" for each in table.headings)
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{_latex(f'The study {study.name}. {caption}')}}}",
        rf"\label{{tab:{study.name}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{ll{'r' * len(table.headings)}}}",
        r"\toprule",
        row("Size", "Objective", *headings),
    ]
    previous = None
    for size, objective, entries in table.rows:
        if size != previous:
            lines.append(r"\midrule")
        lines.append(row(_latex(size) if size != previous else "", _latex(objective), *map(entry, entries)))
        previous = size
    if any(table.baselines):
        lines += [r"\midrule", row("", "baseline", *map(_latex, table.baselines))]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _latex(text: str) -> str:
    symbols = {"±": r"$\pm$", "↓": r"$\downarrow$", "↑": r"$\uparrow$", "^": r"\^{}", "~": r"\~{}"}
    return re.sub(r"([_%&#${}])", r"\\\1", text).translate(str.maketrans(symbols))
