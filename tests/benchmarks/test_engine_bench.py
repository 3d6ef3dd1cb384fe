import re

from benchmarks import engine, limits


def test_it_reports_every_row_beside_the_limits_and_transformers(tiny, capsys, monkeypatch):
    monkeypatch.setattr(engine, "ROUNDS", 1)
    monkeypatch.setattr(limits, "MEMORY_BYTES", 1 << 20)
    engine.report(str(tiny.folder), threads=2)
    output = capsys.readouterr().out
    assert re.search(r"Limits: [\d.]+ GB/s and \d+ GFLOP/s", output)
    for work in ("prefill of 256", "decode of 1 at 256", "decode of 32 at 256"):
        assert re.search(rf"{work} +[\d.]+ +\d+% +\d+% +[\d.]+ \(\w+\) +[\d.]+x", output)
