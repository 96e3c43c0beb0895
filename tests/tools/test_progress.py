import re
import subprocess
import sys

from support.terminal import on_terminal

WORK = """
import sys, time
from chunkfs.tools import progress

progress._DELAY_SECONDS = 0
with progress.Progress("export", lambda: [10**6] * 4) as bar:
    while sys.stderr.isatty() and not (bar._bar and bar._bar.tasks[0].total):
        time.sleep(0.01)
    for _ in range(2):
        time.sleep(0.05)
        bar.advance(10**6)
    with bar.hidden():
        print("a finding")
"""


def test_a_terminal_shows_rate_and_time_left_and_results_stay_on_standard_output():
    shown, piped = on_terminal([sys.executable, "-c", WORK], streams=["stderr"])
    assert re.search(r"export .* 50% 2.0/4.0 MB [0-9.]+ [kMG]B/s \d:\d\d:\d\d left", shown)
    assert piped == b"a finding\n"


def test_a_pipe_gets_no_bar():
    done = subprocess.run([sys.executable, "-c", WORK], capture_output=True, env={"FORCE_COLOR": "1"})
    assert (done.stdout, done.stderr) == (b"a finding\n", b"")
