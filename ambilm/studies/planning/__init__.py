"""What a study will cost, and the layout in which each of its runs fits."""
