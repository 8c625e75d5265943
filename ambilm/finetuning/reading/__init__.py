"""From files to items: `reader` for every task, with a file for each layout that is no plain table."""
