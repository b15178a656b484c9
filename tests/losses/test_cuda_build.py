"""The CUDA library compiles, links and loads. None of this needs a GPU."""

import os
import re
import subprocess
import sys

import pytest

from common.losses import build

try:
    NVCC = build.find_nvcc()
except build.BuildError:
    pytest.skip("no nvcc", allow_module_level=True)


@pytest.mark.skipif("LANGGUIDE_TEST_HUGE" not in os.environ, reason="takes a minute: set LANGGUIDE_TEST_HUGE")
def test_kernels_spill_no_registers_on_the_oldest_and_a_recent_gpu(tmp_path):
    targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in (75, 90)]
    command = [NVCC, "-std=c++20", "-O3", "-Xptxas=-v", "--Werror=all-warnings", *targets, "-c"]
    jobs = [
        subprocess.Popen([*command, source], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        for source in build.SOURCES.glob("*.cu")
    ]
    report = "".join(job.communicate()[1] for job in jobs)
    assert not any(job.returncode for job in jobs), report
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report


def test_it_links_registers_and_spills_no_registers(monkeypatch):
    no_spills = "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error"
    monkeypatch.setenv("NVCC_APPEND_FLAGS", no_spills)
    libraries = build.cuda_library([90]), build.cpu_library()  # in the order that they are loaded
    assert b"libcudart.so" not in libraries[0].read_bytes()
    code = """
import sys, torch
ops = "langguide::losses_and_gradients", "langguide::scale"
for library in sys.argv[1:]:
    torch.ops.load_library(library)
print([torch._C._dispatch_has_kernel_for_dispatch_key(op, key) for op in ops for key in ("CPU", "CUDA")])
"""
    done = subprocess.run([sys.executable, "-c", code, *libraries], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[True, True, True, True]\n"), done.stderr
