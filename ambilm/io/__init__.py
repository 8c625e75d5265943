"""Files and streams: atomic writes, locks, text, remote storage and progress reports."""
