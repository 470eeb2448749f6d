import subprocess
import sys

import pytest

PARENT = """
import os, subprocess, sys, time
subprocess.Popen([sys.executable, "-c", sys.argv[1], str(os.getpid())])
time.sleep(60)
"""
CHILD = """
import os, sys, time
from trunkline.common.processes import die_with_parent
parent = int(sys.argv[1])
if {late}:
    print("started", flush=True)
    while os.getppid() == parent:
        time.sleep(0.01)
die_with_parent(parent)
print("tied", flush=True)
time.sleep(20)
print("survived")
"""


@pytest.mark.parametrize("late", [False, True], ids=["parent killed after the call", "parent killed before the call"])
def test_a_child_does_not_outlive_its_killed_parent(late):
    command = [sys.executable, "-c", PARENT, CHILD.format(late=late)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as parent:
        assert parent.stdout.readline() == ("started\n" if late else "tied\n")
        parent.kill()
        assert parent.stdout.read() == ""  # The pipe ends when the child does.
