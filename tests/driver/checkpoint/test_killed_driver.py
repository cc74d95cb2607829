"""Run as a script, this file is the driver that is killed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import sparktrain as st
from sparktrain.core.storage.directory import Directory
from tests.support import iris

pytestmark = pytest.mark.slow

MOMENTS = {
    "between-saves": 6,
    "00000001-last.safetensors": 0,
    "00000003-optimizer.safetensors": 6,
    "00000001.json": 0,
    "00000003.json.part": 6,
    "00000003.json": 6,
    "clearing-up": 9,
}


def program(directory, *listeners):
    return iris.fit(
        st.MaxEpochs(4), config=iris.ADAM, checkpoint_dir=directory, listeners=listeners
    )


def die_at(moment, directory):
    write = Directory.write
    delete = Directory.delete

    def die_if(now):
        if now:
            os.kill(os.getpid(), signal.SIGKILL)

    def write_half(self, name, chunks):
        content = b"".join(chunks())
        written = content[: len(content) // 2] if name.endswith(moment) else content
        write(self, name, lambda: [written])
        die_if(name.endswith(moment))

    def delete_one(self, name, **options):
        delete(self, name, **options)
        die_if(moment == "clearing-up" and name.endswith(".json"))

    Directory.write = write_half
    Directory.delete = delete_one
    program(directory, iris.Events(lambda p: die_if(moment == "between-saves" and p.round == 7)))


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("killed")
    root = Path(__file__).parents[3]
    environment = {**os.environ, "PYTHONPATH": str(root), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__, directory], env=environment, check=True, timeout=120)
    return directory


@pytest.mark.parametrize("moment", MOMENTS)
def test_the_same_program_resumes_to_the_same_weights(killed, moment):
    events = iris.Events()
    undisturbed = program(killed / f"undisturbed-{moment}")
    resumed = program(killed / moment, events)
    assert events.rounds[0].round == MOMENTS[moment]
    iris.assert_same_weights(resumed.last_model, undisturbed.last_model)
    assert resumed.scores == undisturbed.scores
    assert set(os.listdir(killed / moment)) == set(os.listdir(killed / f"undisturbed-{moment}"))


if __name__ == "__main__":
    # Each driver is a fork, which spares it the seconds that importing torch takes.
    iris.ADAM.optimizer(iris.linear().parameters())
    for moment in MOMENTS:
        if (child := os.fork()) == 0:
            die_at(moment, Path(sys.argv[1], moment))
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
