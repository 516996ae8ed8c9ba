"""Ends many interpreters with daemon threads inside the package: `exits.py COUNT [AT_ONCE]`.

Each must exit with status 0 and nothing on stderr. The tests run a few.
"""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
INSIDE = ["index", "path", "collection", "early-collection", "finalizer", "daemon-finalizer"]
# Where a busy thread is at the exit is down to chance, so half of all runs are of those.
RACES = [["exiting.py", "mock"], ["exiting_inside.py", "busy"]]
SCENES = [
    scene
    for way, race in zip(INSIDE, itertools.cycle(RACES))
    for scene in (["exiting_inside.py", way], race)
]


def failure_of(scene):
    command = [sys.executable, PROGRAMS / scene[0], *scene[1:]]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    except subprocess.TimeoutExpired:
        return f"{' '.join(scene)}: it hangs"
    if done.returncode or done.stderr:
        return f"{' '.join(scene)}: status {done.returncode}: {done.stderr}"
    return None


def failures(count, at_once=2):
    with ThreadPoolExecutor(at_once) as pool:
        scenes = itertools.islice(itertools.cycle(SCENES), count)
        return list(filter(None, pool.map(failure_of, scenes)))


if __name__ == "__main__":
    count, *at_once = map(int, sys.argv[1:])
    found = failures(count, *at_once)
    print(*found, f"{count - len(found)} of {count} exits were clean", sep="\n")
    sys.exit(bool(found))
