import random

import pytest

from ambilm.io import lines


@pytest.mark.parametrize("tail", [b"", b"cut sh"])
@pytest.mark.parametrize("count", [0, 1, 200])
def test_backwards_is_forwards_reversed(tmp_path, monkeypatch, count, tail):
    monkeypatch.setattr(lines, "_BLOCK", 16)
    rng = random.Random(0)
    written = [b"x" * rng.randrange(40) + b"\n" for _ in range(count)]
    (file := tmp_path / "log").write_bytes(content := b"".join(written) + tail)
    found = list(lines.lines_backwards(file))
    assert [line for _, line in found] == written[::-1]
    assert all(content.startswith(line, start) for start, line in found)


def test_spread_lines_run_evenly_from_the_first_to_the_last(tmp_path):
    (file := tmp_path / "log").write_text("".join(f"{number:05d}\n" for number in range(10_001)) + "100")
    assert list(map(int, lines.spread_lines(file, 11))) == pytest.approx(range(0, 10_001, 1000), abs=1)
    assert list(map(int, lines.spread_lines(file, 20_000))) == list(range(10_001))
