"""A study's scores, verdicts and laws, and every form that they are shown in.

    inputs.py     the study and its folder -> `ScoreTable`
    scores.py     that table: one row for each metric of each result that stands
    columns.py    the scores that may be compared with one another
    means.py      their means over seeds, with 95% intervals
    curves.py     those means as curves, and the best size at a budget
    trend.py      whether a ranking has settled along training
    obstacles.py  what keeps a gap from being a verdict
    verdicts.py   who wins
    laws.py       the scaling laws, of the runs that law_runs.py admits

The terminal, the page, LaTeX, the CSV files, `results()` and MLflow only show what these work out. Start
reading at `report.py`.
"""
