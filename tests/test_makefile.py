"""What `make demo` lets through, of the lines that a real spark-submit printed."""

import subprocess
from pathlib import Path

NOISE = """\
WARNING: Using incubator modules: jdk.incubator.vector
Using Spark's default log4j profile: org/apache/spark/log4j2-defaults.properties
26/12/31 06:44:53 INFO SparkContext: Running Spark version 4.3.0
26/12/31 06:44:54 WARN NativeCodeLoader: Unable to load native-hadoop library for your platform
Setting Spark log level to "ERROR".
netlib-blas: JNI_OnLoad: dlopen(libblas.so.3) failed: libblas.so.3: cannot open shared object file
"""
ERROR = "26/12/31 06:44:55 ERROR SparkContext: Error initializing SparkContext."


def test_the_demo_hides_the_start_of_the_jvm_but_no_error(tmp_path):
    submit = tmp_path / "bin" / "spark-submit"
    submit.parent.mkdir()
    submit.write_text(f"#!/bin/sh\necho Held-out AUC\ncat >&2 <<'END'\n{NOISE}{ERROR}\nEND\nexit 3")
    submit.chmod(0o755)
    made = ["--old-file=java", f"--old-file={tmp_path}/.demo"]
    done = subprocess.run(
        ["make", "--no-print-directory", *made, f"VENV={tmp_path}", "demo"],
        cwd=Path(__file__).parents[1],
        env={"PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, "Held-out AUC\n")
    assert [line for line in done.stderr.splitlines() if not line.startswith("make")] == [ERROR]
