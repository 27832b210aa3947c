import os
import pty
import re
import select
import shutil
import signal
import subprocess
import termios
import urllib.request

import pytest

from tests.harness import Started, reports, start, train
from trainer.main import main

JOB = "tests.jobs.regression:job"


def test_plain_lines_say_what_is_trained_how_it_goes_and_what_was_best(tmp_path):
    result = train(JOB, "--out", tmp_path, "--steps", 4, "--report.every", 2, "--device", "cpu", ranks=2)
    for text in result.output, (tmp_path / "train.log").read_text():
        assert "on 2 x CPU" in text and text.count("warning: training on the CPU") == 1
        assert "total 143" in text and "train 23 examples, valid 11 examples" in text
        line = r"step 2/4  epoch 0  loss [\d.]+ .* lr 0.001 .* examples/s .*"
        line += r"data \d+% forward \d+% backward \d+%.* update"
        assert len(re.findall(line, text)) == 1
        assert re.search(r"best loss [\d.]+ at step 4", text) and "\r" not in text
    keys = [(line["step"], key) for line in reports(tmp_path) for key in line if key.endswith("/loss")]
    assert keys == [(2, "train/loss"), (4, "train/loss"), (4, "valid/loss")]


def on_a_terminal(words):
    terminal = os.open(words[0], os.O_WRONLY | os.O_NOCTTY)
    for descriptor in 1, 2:
        os.dup2(terminal, descriptor)
    return main(words[1:])


def test_a_terminal_gets_a_progress_bar_and_the_log_does_not(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    words = os.ttyname(terminal), JOB, "--out", tmp_path, "--steps", 4, "--report.every", 2
    run, shown = Started(f"{__name__}:on_a_terminal", words), b""
    while None in run.codes or select.select([screen], [], [], 0)[0]:
        if select.select([screen], [], [], 0.05)[0]:
            shown += os.read(screen, 4096)
    for descriptor in screen, terminal:
        os.close(descriptor)
    assert run.codes == [0] and re.search(rb"50%\|.*\| 2/4 .*epoch 0, loss", shown)
    assert "%|" not in (tmp_path / "train.log").read_text()


def test_every_rank_serves_clean_metrics_on_loopback(tmp_path):
    run = start(JOB, "--out", tmp_path, "--steps", 10**9, "--report.every", 5, "--valid.every", 5, ranks=4)
    urls = run.wait_for(re.compile(r"metrics at (.*)\n"))[1].split()
    run.wait_for("step 10/")
    assert len(set(urls)) == 4 and all(url.startswith("http://127.0.0.1:") for url in urls)
    pages = [urllib.request.urlopen(url).read().decode() for url in urls]
    run.kill(0, signal.SIGTERM)
    run.finish()
    for rank, page in enumerate(pages):
        for name in "steps_total", "loss", "data_wait_seconds_total", "queue_capacity_batches":
            assert float(re.search(rf'^trainer_{name}{{rank="{rank}".*}} (.*)$', page, re.MULTILINE)[1]) > 0
        assert f'trainer_queue_batches{{rank="{rank}",stream="train"}}' in page
    if not shutil.which("promtool"):
        pytest.skip("needs promtool")
    for page in pages:
        lint = subprocess.run(["promtool", "check", "metrics"], input=page, text=True, capture_output=True)
        assert (lint.returncode, lint.stdout + lint.stderr) == (0, "")


def test_help_lists_the_trainers_options_and_the_jobs():
    output = train(JOB, "--help", ranks=2).output
    assert "--job.width" in output and output.count("Padded tokens in a micro-batch") == 1
