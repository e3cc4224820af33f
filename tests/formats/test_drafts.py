"""What becomes of the drafts of saves that are killed, or that overlap."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from pir.base.files import text_writer, write_files

HALF_A_SAVE = """
import pathlib, sys
from pir.base.files import write_files

def write(draft):
    draft.write_text("half")
    print(flush=True)
    sys.stdin.read()

write_files({pathlib.Path(sys.argv[1]): write})
"""


def paused_save(path):
    process = subprocess.Popen([sys.executable, "-c", HALF_A_SAVE, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def test_the_next_save_removes_a_killed_ones_draft_and_spares_a_living_ones(tmp_path):
    with paused_save(tmp_path / "killed") as killed, paused_save(tmp_path / "slow") as slow:
        killed.kill()
        killed.wait()
        assert len(list(tmp_path.rglob("new"))) == 2
        write_files({tmp_path / "next": text_writer("whole")})
        assert len(list(tmp_path.rglob("new"))) == 1
        slow.communicate()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"next": "whole", "slow": "half"}


def test_saves_into_one_folder_may_overlap(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda i: write_files({tmp_path / str(i): text_writer(str(i))}), range(200)))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {str(i): str(i) for i in range(200)}
