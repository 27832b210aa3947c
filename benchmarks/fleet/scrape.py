"""`python -m benchmarks.fleet.scrape`: what scraping a rank costs in throughput.

The job is the worst case: steps of about a millisecond, all in Python, so that a scrape competes with
training for the GIL. One scrape a second is lost in a machine's noise, so the cost is also worked out from
a rate fifty times that.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from functools import partial

from benchmarks.harness.sampling import Sample, interleave
from benchmarks.harness.settings import ROOT

ROUNDS = 20
FAST_SCRAPES = 50


def sample(url: str, scrapes: int) -> Sample:
    """Steps a second, over one second with this many scrapes spread through it."""

    def steps() -> tuple[int, float]:
        with urllib.request.urlopen(f"{url}/status") as answer:
            return json.load(answer)["step"], time.perf_counter()

    first, start = steps()
    headers = {"Accept-Encoding": "gzip"}  # as Prometheus sends
    request = urllib.request.Request(f"{url}/metrics", headers=headers)
    for index in range(scrapes):
        time.sleep(max(0.0, start + (index + 0.5) / scrapes - time.perf_counter()))
        with urllib.request.urlopen(request) as answer:
            answer.read()
    time.sleep(max(0.0, start + 1 - time.perf_counter()))
    last, end = steps()
    return {"rate": (last - first) / (end - start), "scrapes": scrapes / (end - start)}


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "trainer.main", "tests.cluster.bottleneck_job:job", f"--out={out}"]
        command += ["--device=cpu", "--threads=1", "--loaders.local=0", "--metrics.port=0"]
        command += [f"--{name}=100000000" for name in ("steps", "valid.every", "checkpoint.every")]
        command += ["--report.every=5000"]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as trainer:
            try:
                assert trainer.stdout is not None
                url = next(filter(None, map(re.compile(r"(http://\S+)/metrics").search, trainer.stdout)))[1]
                trainer.stdout.readline()  # the first report, after which every metric has a value
                samplers = {str(scrapes): partial(sample, url, scrapes) for scrapes in (0, 1, FAST_SCRAPES)}
                samples = interleave(samplers, ROUNDS)
            finally:
                trainer.kill()

    print(f"unscraped: {statistics.median(one['rate'] for one in samples['0']):.0f} steps a second")
    for name in ("1", str(FAST_SCRAPES)):
        pairs = zip(samples[name], samples["0"], strict=True)
        costs = [(1 - scraped["rate"] / alone["rate"]) / scraped["scrapes"] for scraped, alone in pairs]
        low, middle, high = statistics.quantiles(costs)
        print(
            f"one scrape a second costs {middle:.2%} (quartiles {low:.2%}, {high:.2%}), from {name} a second"
        )


if __name__ == "__main__":
    main()
