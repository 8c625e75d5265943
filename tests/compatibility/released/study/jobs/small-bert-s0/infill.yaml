format: 1
method: infill
gaps: 8
