"""The explorer's page, in Chromium."""

import json
import re

import numpy as np
import pytest
from browser import chromium
from hypothesis import given

import graphdsl as gd

pytestmark = pytest.mark.oracle

HOSTILE = "</script><img src=x onerror=document.title='run'><!-- $data \\u003c &amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a drawing from a file. The page must raise no error, and ask for nothing else."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    problems, file = [], tmp_path / "page.html"
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda asked: asked.url == file.as_uri() or problems.append(asked.url))

    def open_(drawing):
        drawing.save(file)
        page.goto(file.as_uri())
        return page

    yield open_
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def minilm():
    import sentence_similarity as example

    return example.build(*example.download())


def labels(page, look=""):
    return [each.get_attribute("aria-label") for each in page.locator(f".node{look}").all()]


def click(page, name):
    page.locator(f'.node[aria-label="{name}"] > rect').first.click(position={"x": 12, "y": 12})


def find(page, text):
    page.fill("#search", text)
    page.press("#search", "Enter")


def lit(page, pane):
    return page.locator(f"#{pane} .line.chosen").all_text_contents()


def data_of(drawing):
    return json.loads(re.search(r'"application/json">(.*?)</script>', drawing.html())[1])


def test_scopes_open_and_close(opened, minilm):
    page = opened(gd.draw(minilm.graph))
    folded = ["embeddings", *(f"layer{i}" for i in range(6)), "pooling"]
    assert labels(page, ".folded") == folded
    click(page, "layer2")
    assert labels(page, ".open") == ["layer2"] and "attention" in labels(page, ".folded")
    click(page, "attention")
    assert "layer2/attention/Softmax" in labels(page)
    boxes = page.eval_on_selector_all(
        ".node:not(.open) > rect", "all => all.map(each => each.getBoundingClientRect().toJSON())"
    )
    for i, a in enumerate(boxes):
        for b in boxes[:i]:
            is_beside = a["right"] <= b["left"] or b["right"] <= a["left"]
            assert is_beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
    click(page, "attention")
    assert labels(page, ".open") == ["layer2"]
    page.click("#fold")
    assert labels(page, ".folded") == folded


def test_pan_and_zoom(opened, minilm):
    page = opened(gd.draw(minilm.graph))
    node = page.locator('.node[aria-label="layer2"] > rect')
    before = node.bounding_box()
    page.mouse.move(before["x"] + 5, before["y"] + 5)
    page.mouse.down()
    page.mouse.move(before["x"] + 105, before["y"] + 55, steps=3)
    page.mouse.up()
    assert node.bounding_box()["x"] == pytest.approx(before["x"] + 100, abs=1)
    assert not labels(page, ".open")  # a drag is no click
    page.mouse.wheel(0, -300)
    page.wait_for_timeout(200)
    assert node.bounding_box()["width"] > 1.5 * before["width"]


def test_an_op_is_linked_with_its_three_texts(opened, minilm):
    page = opened(gd.draw(minilm.graph))
    page.fill("#search", "softmax")
    assert page.inner_text("aside h2") == "6 matches" and len(labels(page, ".found")) == 6
    find(page, "layer3 softmax")
    assert labels(page, ".chosen") == ["layer3/attention/Softmax"]
    details = page.inner_text("aside")
    assert "float32[batch, 12, seq, seq]" in details and "seq from axis 1 of ids" in details
    assert "logits = ./Add" in details and "./MatMul_1 MatMul" in details
    assert "gd.nn.softmax(scores + bias)" in lit(page, "source")[0]
    assert lit(page, "dump")[0].startswith("layer3/attention/Softmax: float32")
    assert any("stablehlo.maximum" in line for line in lit(page, "stablehlo"))
    page.locator("#stablehlo .line", has_text="stablehlo.add").first.click()
    assert labels(page, ".chosen") == ["layer3/attention/Add"]
    page.locator("#dump .line", has_text="layer3/attention/Divide: ").click()
    assert labels(page, ".chosen") == ["layer3/attention/Divide"]
    page.locator("#source .line", has_text="ids = gd.placeholder").click()
    assert labels(page, ".chosen") == ["ids"]
    page.click("aside button")
    assert page.inner_text("aside h2") == "embeddings/Take" and "axis = 0" in page.inner_text(
        "aside"
    )
    find(page, "embeddings/Add")
    assert "seq <= 512" in page.inner_text("aside")


def test_a_page_has_no_weights_no_folders_and_no_other_source(minilm, tmp_path):
    page = gd.draw(minilm.graph).html()
    assert len(page) < 1e6 and "examples/" not in page and "hf_hub_download" not in page
    with gd.Graph() as graph:
        gd.placeholder(gd.float32, [9]) * np.full(9, 0.123456, np.float32).cumsum()
    gd.save(graph, tmp_path / "saved.gdsl")
    assert "0.123456" in (tmp_path / "saved.gdsl").read_text()
    for each in graph, gd.load(tmp_path / "saved.gdsl"):
        page = gd.draw(each).html()
        assert "0.246912" not in page and "2.46912" not in page and 'dense<"0x' not in page


def test_faults_are_red(opened):
    with gd.Graph(defer_errors=True) as graph:
        x = gd.placeholder(gd.float32, ["n", 4], name="x")
        with gd.name_scope("block"):
            gd.exp(gd.tanh(x) @ np.ones((5, 2), np.float32))
    page = opened(gd.draw(graph))
    assert labels(page, ".fault") == ["block"]
    assert "1 fault" in page.inner_text("aside h2")
    page.click("aside button")
    assert labels(page, ".fault") == ["block/MatMul"]
    assert "they are 4 and 5" in page.inner_text("aside pre")
    stroke = page.eval_on_selector(".fault > rect", "each => getComputedStyle(each).stroke")
    assert stroke == "rgb(198, 40, 40)" and "tests/oracles" not in page.content()
    find(page, "Tanh")
    assert "stablehlo.tanh" in "".join(lit(page, "stablehlo"))


def test_users_text_stays_text(opened):
    with gd.Graph(defer_errors=True) as graph:
        x = gd.placeholder(gd.float32, [2])
        gd.einsum(HOSTILE, x), gd.constant("</script>")
        gd.ops.Exp.create(graph.scope.with_location(HOSTILE[9:], 3), x)
    page = opened(gd.draw(graph))
    find(page, "Einsum")
    assert "</script><img src=x" in page.inner_text("aside")
    assert page.title() == "page" and page.locator("img").count() == 0
    assert "<img" not in gd.draw(graph).html(title=HOSTILE)


def test_a_diff_and_a_profile_colour_the_graph(opened):
    def build(scale, last):
        with gd.Graph() as graph:
            x = gd.placeholder(gd.float32, [300, 300], name="x")
            last(gd.tanh(x @ x) * scale)
        return graph

    old, new = build(2, gd.sin), build(3, lambda y: gd.exp(gd.sin(y)))
    page = opened(gd.draw(new, diff=gd.diff_graphs(old, new)))
    assert labels(page, ".added") == ["Exp"] and labels(page, ".changed") == ["Multiply"]
    times = gd.profile(gd.Session(new), "Exp", {"x": np.ones((300, 300))})
    page = opened(gd.draw(new, profile=times))
    assert page.locator("aside button").first.inner_text() == next(iter(times.ops))


def test_a_notebook_shows_the_page(browser, minilm):
    page = browser.new_page()
    page.set_content(minilm.graph._repr_html_())
    assert page.frame_locator("iframe").locator("aside h2").inner_text() == "315 ops"


def test_an_empty_graph_a_part_and_a_long_scope(opened):
    assert opened(gd.draw(gd.Graph())).inner_text("aside h2") == "0 ops"
    with gd.Graph() as graph:
        x = gd.placeholder(gd.float32, ["n"], name="x")
        for _ in range(12_000):
            x = -x
    page = opened(gd.draw(graph, only=["Negative_5"], dims={"n": 3}))
    assert labels(page) == ["Negative_4", "Negative_5"] and "float32[3]" in page.inner_text("#dump")
    page = opened(gd.draw(graph))
    find(page, "Negative_11999")
    assert labels(page, ".chosen") == ["Negative_11999"] and len(labels(page)) < 200


@given(gd.testing.graphs())
def test_any_graph_has_a_page_with_stablehlo(case):
    data = data_of(gd.draw(case.graph))
    assert {op.name for op in case.graph.operations} <= {op["name"] for op in data["ops"]}
    assert not [line for line, *_ in data["panes"]["stablehlo"] if "no module" in line]


def test_ops_that_need_static_sizes_leave_the_others_their_stablehlo(graph):
    x = gd.placeholder(gd.float32, ("n", "n"))
    gd.cond(gd.linalg.det(gd.tanh(x)) > 0, lambda: gd.fft.rfft(gd.sin(x)), lambda: gd.fft.rfft(x))
    text = "\n".join(line for line, *_ in data_of(gd.draw(graph))["panes"]["stablehlo"])
    assert "stablehlo.tanh" in text and "stablehlo.sine" in text and "no module" not in text
