from scripts.bench import tables


def samples(*seconds):
    counts = {"process_seconds": 9, "reads": 3, "peak_bytes": 0}
    return [{"first_step_seconds": value, **counts} for value in seconds]


def test_tables_give_medians_and_the_manual_gets_one(tmp_path):
    def case(empty):
        rows = {"stock warm disk": samples(3, 4, 9), "cachekit, empty": samples(empty)}
        return {"samples": rows, "bytes": 1}

    cases = {"gpt2": case(3), "llama": case(3.6)}
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- make bench -->\nold\n<!-- end -->\nAfter\n")
    results = {"machine": "a machine", "cases": cases}
    tables.publish("bench", tables.summary(results), page)

    lines = page.read_text().splitlines()
    assert "| stock torch, warm disk | 4.0 ±3.0 | 4.0 ±3.0 |" in lines
    assert "| empty / stock warm disk | 0.75 | 0.90 |" in tables.render(results)
    assert (lines[0], lines[-1]) == ("Before", "After") and "old" not in lines
    assert not any("cold" in line for line in lines)
    assert sum(line.startswith("|---") for line in lines) == 1
