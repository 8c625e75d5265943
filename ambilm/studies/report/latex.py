"""The table of results, for a paper."""

import re
from collections.abc import Mapping

from ambilm.studies.report.tables import Table, TableCell

_SYMBOLS = {"±": r"$\pm$", "↓": r"$\downarrow$", "↑": r"$\uparrow$", "^": r"\^{}", "~": r"\~{}"}


def table_latex(study_name: str, table: Table, answers: Mapping[str, str]) -> str:
    """Write the table as a float that shrinks to the width of the line, with the verdicts as comments."""
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        *(f"% {' '.join(f'{title}. {answer}'.split())}" for title, answer in answers.items()),
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{_latex(f'The study {study_name}. {table.caption}')}}}",
        rf"\label{{tab:{study_name}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{ll{'r' * len(table.headings)}}}",
        r"\toprule",
        _row("Size", "Objective", *map(_heading, table.headings)),
    ]
    previous = None
    for size, objective, cells in table.rows:
        if size != previous:
            lines.append(r"\midrule")
        lines.append(_row(_latex(size) if size != previous else "", _latex(objective), *map(_entry, cells)))
        previous = size
    if any(table.baselines):
        lines += [r"\midrule", _row("", "baseline", *map(_latex, table.baselines))]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _heading(text: str) -> str:
    """A heading takes a line for its evaluation and one for its metric."""
    return r"\shortstack[r]{" + _latex(text).replace(": ", r" \\ ") + "}"


def _entry(cell: TableCell) -> str:
    number = _latex(cell.number)
    if cell.best:
        number = rf"\textbf{{{number}}}"
    return number + _latex(cell.remark)


def _row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _latex(text: str) -> str:
    return re.sub(r"([_%&#${}])", r"\\\1", text).translate(str.maketrans(_SYMBOLS))
