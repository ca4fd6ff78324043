import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from packing import build_plan
from packing.report import describe, summary
from packing.report.compare import compare
from packing.report.page import as_page
from tests.report.plans import in_order

HOSTILE = "\"'><script>x()</script><img src=x>[bold]:smile:\x1b[2J\u202e\ud800"
# Loads the page in frames of two widths, and writes down what the browser made of it.
PROBE = """<!doctype html><body><script>
const found = {};
function measure(frame) {
  const page = frame.contentDocument, root = page.documentElement;
  const boxes = query => [...page.querySelectorAll(query)].map(each => each.getBoundingClientRect());
  const style = each => frame.contentWindow.getComputedStyle(each);
  found[frame.width] = {
    overflow: root.scrollWidth - root.clientWidth,
    charts: boxes(".plot svg").map(box => [box.width, box.height]),
    limits: boxes(".limit").filter(box => box.height > 50).length,
    colours: new Set([...page.querySelectorAll(".piece")].map(each => style(each).fill)).size,
    background: style(root).backgroundColor,
    injected: page.querySelectorAll("script, img").length,
    text: page.body.innerText,
  };
  document.querySelector("pre").textContent = JSON.stringify(found);
}
</script><pre></pre>
<iframe width=1200 onload="measure(this)" src="page.html"></iframe>
<iframe width=360 onload="measure(this)" src="page.html"></iframe>
"""


@pytest.fixture(scope="module")
def hostile():
    """Many sources, and a user's text wherever one can put it."""
    rng = np.random.default_rng(0)
    lengths = [rng.integers(1, 70, 60) for _ in range(80)]
    plan = build_plan(lengths, [[1] * 80, [9] + [1] * 79], 64, "drop", limits={HOSTILE: (lengths, 60)})
    shift = {"stat": HOSTILE, "type": "category", "category": HOSTILE, "before": 0.5, "after": 0.25, "effect_size": 0.3}
    example = {"file": HOSTILE, "line": 7, "reason": HOSTILE, "text": HOSTILE + "w" * 150}
    step = {"name": HOSTILE, "kind": "filter", "rows_in": 90, "rows_out": 60, "estimated": True}
    ops = [{"steps": [step | {"examples": [example], "shifts": [shift]}]}] * 80
    return plan.with_metadata(names=[HOSTILE + "w" * 9 * i for i in range(80)], tokenizer=HOSTILE, ops=ops)


@pytest.fixture(scope="module")
def page(hostile):
    report = describe(hostile, global_batch_size=8, data_parallel_size=4)
    return as_page(hostile, report | {"comparison": compare(hostile, [32], 8)})


def parsed(markup):
    tags, attributes, parser = set(), set(), HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.add(tag), attributes.update(dict(pairs)))
    parser.feed(markup)
    return tags, attributes


def test_names_stay_text_on_the_page_and_in_a_notebook(hostile, page):
    for markup in page, hostile._repr_html_():
        tags, attributes = parsed(markup.encode().decode())
        assert not tags & {"script", "img", "link", "iframe"}
        assert not attributes & {"src", "href"}
        assert "&lt;script&gt;x()" in markup
        assert not re.search("[\x1b\u202e]|url\\(|@import", markup)


def test_names_stay_text_in_the_terminal(hostile):
    text = summary(hostile)
    assert "[bold]:smile:\\x1b[2J\\u202e" in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_the_page_shows_what_each_step_removed(page):
    assert "90 in, 60 out, ~30 removed (33.3%)" in page
    assert "from 50.0% to 25.0% (effect size 0.30)" in page
    assert ":7, " in page


def test_a_notebook_shows_the_summary_without_restyling_itself():
    markup = in_order([5, 5, 4, 11])._repr_html_()
    assert "70.00%" in markup
    assert "1 sample dropped" in markup
    assert "style" not in parsed(markup)[0]


def test_a_notebook_says_how_to_get_the_warnings(capsys):
    plan = in_order([5, 5, 4, 11])
    exec(re.search("<code>(.*)</code>", plan._repr_html_())[1], {"plan": plan})
    assert "warning: " in capsys.readouterr().out


def test_a_pack_is_drawn_to_scale_in_its_sources_colours():
    plan = in_order([5], [3])
    pieces = re.findall(
        r'<rect class="piece (c\d)" x="([\d.]+)" y="0.0" width="([\d.]+)"', as_page(plan, describe(plan))
    )
    assert pieces == [("c0", "0.0", "500.0"), ("c1", "500.0", "300.0")]


def test_a_pack_of_very_many_samples_does_not_swell_the_page():
    plan = in_order([1] * 200_000, max_length=100_000)
    assert len(as_page(plan, describe(plan))) < 30_000


@pytest.mark.parametrize(("scheme", "is_dark"), [(1, False), (0, True)])
def test_the_page_renders_in_a_browser_on_wide_and_narrow_screens(page, tmp_path, scheme, is_dark):
    names = os.environ.get("PACKPLAN_TEST_BROWSER"), "chromium", "chromium-browser", "google-chrome"
    browser = next(filter(None, map(shutil.which, filter(None, names))), None)
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install chromium, or set PACKPLAN_TEST_BROWSER")
    (tmp_path / "page.html").write_text(page, "utf-8")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", f"--blink-settings=preferredColorScheme={scheme}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True).stdout
    found = json.loads(html.unescape(re.search(r"(?s)<pre>(.*)</pre>", dom)[1]))

    assert set(found) == {"1200", "360"}
    for seen in found.values():
        assert (seen["overflow"], seen["injected"], seen["limits"]) == (0, 0, 10)
        assert len(seen["charts"]) == 13  # The mix, the fill, the ranks, and ten histograms.
        assert all(width > 150 and height > 80 for width, height in seen["charts"])
        assert seen["colours"] > 1
        assert (int(re.search(r"\d+", seen["background"])[0]) < 128) == is_dark
        assert "<script>x()</script>" in seen["text"]


def test_the_page_owns_up_to_what_it_assumes_or_holds_out_of_view(hostile, page):
    assert "Scroll for more of the 80 sources" in page
    assert "modelled, on 4 ranks" in page
    assert "modelled, assuming 8 ranks" in as_page(hostile, describe(hostile))
