"""Piper's page against its load and in a browser, and MiniLM's profile against its run."""

import tempfile
from pathlib import Path

import numpy as np

import graphdsl as gd
from benchmarks.timing import compare, seconds
from examples import sentence_similarity, speak
from tests.support.browser import chromium

OPEN_EACH_SCOPE = """() => Math.max(...boxes.slice(1).map((box) => {
  for (const each of boxes) each.isOpen = around(box).includes(each);
  drawDiagram();
  const start = performance.now();
  toggle(box);
  view.getBBox();
  return performance.now() - start;
}))"""

graph = gd.load(file := speak.download()[0])
with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    path = Path(folder, "piper.html")
    title = "Writing Piper's page / loading the model"
    compare(title, lambda: gd.draw(graph).save(path), lambda: gd.load(file), rounds=5)
    page = browser.new_page()
    opening = seconds(lambda: (page.goto(path.as_uri()), page.screenshot()))
    slowest = page.evaluate(OPEN_EACH_SCOPE) / 1000
    size = f"{len(graph):,} ops in {path.stat().st_size / 1e6:.1f} MB"
    print(f"It has {size}, and opens in {opening:.2f} s; the slowest scope in {slowest:.2f} s")

encoder = sentence_similarity.build(*sentence_similarity.download())
for shape in (1, 16), (8, 128):
    session = gd.Session(encoder.graph)
    feeds = {encoder.ids: np.ones(shape, np.int32), encoder.mask: np.ones(shape, bool)}
    total = gd.profile(session, encoder.embeddings, feeds).total
    runs = [seconds(lambda s=session, f=feeds: s.run(encoder.embeddings, f)) for _ in range(15)]
    print(f"MiniLM's profile at {shape} / its run: {total / np.median(runs):.3f}x", flush=True)
