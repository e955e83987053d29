"""Loading and validating MiniLM's ONNX file, against onnx-shape-inference's load and inference."""

import subprocess
import sys
from pathlib import Path

import onnx_ir
from huggingface_hub import hf_hub_download
from onnx_shape_inference import infer_symbolic_shapes

import graphdsl as gd
from benchmarks.timing import compare

PEAK = """
import psutil, sys, graphdsl as gd, graphdsl.formats.onnx.reader
before = psutil.Process().memory_info().rss
gd.validate(gd.load(sys.argv[1]))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024 - before)
"""

file = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
compare(
    "Load and validate MiniLM.onnx / onnx-shape-inference",
    lambda: gd.validate(gd.load(file)),
    lambda: infer_symbolic_shapes(onnx_ir.load(file)),
    rounds=11,
)
peak = int(subprocess.check_output([sys.executable, "-c", PEAK, file]))
print(f"{'Its peak memory / the size of the file':64} {peak / file.stat().st_size:6.3f}x")
