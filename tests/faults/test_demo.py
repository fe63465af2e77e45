import re

import pytest

from tests.faults.harness import events, read_lines


@pytest.mark.system
def test_the_demo_survives_real_kills_and_real_allocator_failures(lab):
    lab.write("config.yml", "onward: {seed: 'meant for another script'}")

    output = lab.onward("demo", "--functions", 120).finish()

    first, second = re.findall(r"weights +([0-9a-f]{64})", output)
    assert first == second
    assert "120 of 120 trained on" in output
    _, killed, capped = sorted((lab.folder / "runs/demo").glob("00*"))
    causes = [failure["cause"] for failure in events(killed, "failure")]
    assert set(causes) == {"killed by SIGKILL"}
    assert len(causes) == len(re.findall(r"SIGKILL +at step \d+ cost [\d.]+ s", output))
    assert events(capped, "out_of_memory")
    assert events(capped, "split")
    page = lab.folder / "runs/demo/report.html"
    assert page.as_uri() in output
    assert "killed by SIGKILL" in page.read_text()
    losses = [row["train/loss"] for row in read_lines(capped / "metrics.jsonl")]
    assert losses[-1] < 0.6 * losses[0]
