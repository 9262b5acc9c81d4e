"""The timeline's page, as a browser shows it, and its Chrome trace."""

import dataclasses
import functools
import itertools
import json
import re
import shutil

import pytest
from support import blank, kernel_from, small

import raddle as rd
from raddle.cli.subject import subject
from raddle.view.timeline import write_timeline


@functools.cache
def attention_plan(causal=False):
    return rd.ops.attention.plan(*[rd.spec((4, 4096, 16, 128), rd.bfloat16)] * 3, causal)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert faults == []


@pytest.fixture
def page_of(visit, tmp_path):
    def opened(plan, profile=None):
        plan.timeline(tmp_path / "page.html", profile)
        return visit(tmp_path / "page.html")

    return opened


def point_at(page, owner, label):
    """Moves the mouse to the longest such box in view, and returns the tip."""
    x, y = page.evaluate(
        """([owner, label]) => {
            const length = box => box.end - box.start;
            const [box] = boxes.filter(x => x.owner.startsWith(owner) && x.label.includes(label))
                .filter(x => x.start >= from && x.end <= to).sort((a, b) => length(b) - length(a));
            const clearOfTheSource = document.querySelector("footer").getBoundingClientRect().top - 30;
            scrollBy(0, Math.max(0, box.strip.getBoundingClientRect().top + box.y - clearOfTheSource));
            const frame = canvas.getBoundingClientRect();
            return [frame.x + toX(box.start + length(box) / 2), frame.y + toY(box) + box.h / 2];
        }""",
        [owner, label],
    )
    page.mouse.move(x, y)
    return page.inner_text("#tip")


def shown(page):
    return [int(number.replace(",", "")) for number in re.findall(r"[\d,]+", page.inner_text("#range"))]


def lit(page):
    return "\n".join(page.locator("#source .lit").all_inner_texts())


def notes(page, kind):
    """The note under each track or buffer, by its name."""
    names, texts = (page.locator(f".{kind} .{part}").all_inner_texts() for part in ("name", "note"))
    return dict(zip(names, texts, strict=True))


def click(page):
    page.mouse.down()
    page.mouse.up()


def test_the_page_in_a_browser(page_of):
    page = page_of(attention_plan())
    assert list(notes(page, "track")) == ["loader", "math 0", "math 1", "L2", "matrix unit"]
    assert "Modelled" in page.inner_text("#subtitle")
    whole = shown(page)
    page.click("#in")
    page.mouse.move(700, 200)
    page.mouse.wheel(0, -600)
    page.wait_for_function(f"to - from < {whole[1] / 4}")
    assert re.search(r"(?s)math 1: .*exp2.*forward.py:\d+ +p = rd.exp2", point_at(page, "math 1", "exp2"))
    assert "p = rd.exp2" in lit(page)
    tip = point_at(page, "loader", "slot of k")
    assert re.search(r"(?s)waits for an empty slot of k.*\n  forward.py:\d+ +keys = item.*\n    item.py:\d+", tip)
    assert "v, slot 1" in point_at(page, "bytes", "v, slot 1")
    before = shown(page)
    page.mouse.down()
    page.mouse.move(100, 200)
    page.mouse.up()
    assert shown(page)[0] > before[0]
    assert "Pinned" not in page.inner_text("#pinned")
    page.click("#all")
    assert shown(page) == whole


def test_the_page_says_what_limits_speed_and_what_each_track_waits_for(page_of):
    page, report = page_of(attention_plan()), attention_plan().report()
    assert page.inner_text("#limit") == f"Speed is limited by {report['limit']}."
    for track, waits in report["stalls"].items():
        main = [f"{share:.0%} for {cause}" for cause, share in waits.items() if share >= 0.01]
        assert notes(page, "track")[track] == f"waits {', '.join(main)}"


def test_a_measured_page_has_its_own_waits_and_the_models_limit(page_of):
    plan = attention_plan()
    profile = dataclasses.replace(plan._estimate.timeline, overhead=0.05, scaled_stalls={"loader": {"a barrier": 0.5}})
    page = page_of(plan, profile)
    assert page.inner_text("#limit").startswith("In the model")
    assert plan.report()["limit"] in page.inner_text("#limit")
    assert notes(page, "track")["loader"] == "waits 50% for a barrier"
    another = kernel_from("def f(x, out):\n    out[:] = x[:]\n").compile(small(256), blank(256))
    assert page_of(another, profile).inner_text("#limit") == ""


def test_every_buffer_has_a_name_and_a_row_of_its_own(visit, tmp_path):
    kernel, arguments, constants, _ = subject("gated_delta_rule", [])
    plan = kernel.compile(*arguments, **constants)
    write_timeline(tmp_path / "page.html", plan._estimate.timeline, None)  # which spares building it
    page = visit(tmp_path / "page.html")
    assert list(notes(page, "buffer")) == [buffer.name for buffer in plan._program.buffers]
    frames = [name.bounding_box() for name in page.locator(".buffer .name").all()]
    assert all(a["y"] + a["height"] <= b["y"] for a, b in itertools.pairwise(frames))
    for buffer in plan._program.buffers:
        assert f": {buffer.name}" in point_at(page, f"bytes {buffer.offset:,} ", buffer.name)


def test_the_page_says_which_buffers_share_bytes(page_of):
    source = """def f(a, b, c, out):
    first = a[:, :] @ b[:, :]
    out[:, :] = first.astype(rd.bfloat16) @ c[:, :]
"""
    halves = (rd.spec(shape, rd.bfloat16) for shape in [(128, 384), (384, 128), (128, 256), (128, 256)])
    plan = kernel_from(source).compile(*halves)
    buffers, page = plan.report()["buffers"], page_of(plan)
    ranges = {x["name"]: {*range(x["offset"], x["offset"] + x["bytes"])} for x in buffers}
    assert any(notes(page, "buffer").values())
    for name, note in notes(page, "buffer").items():
        others = [other for other in ranges if other != name and ranges[other] & ranges[name]]
        assert note == (f"shares bytes with {', '.join(others)}" if others else "")


def test_a_click_pins_the_highlighted_lines(page_of):
    page = page_of(attention_plan())
    page.evaluate("show(20000, 10000)")
    point_at(page, "math 0", "exp2")
    softmax = lit(page)
    click(page)
    assert "slot of k" in point_at(page, "loader", "slot of k")
    page.hover("#source")
    assert "p = rd.exp2" in softmax
    assert lit(page) == softmax
    point_at(page, "loader", "slot of k")
    click(page)
    assert "item.keys(k, n" in lit(page)
    for unpin in click, lambda page: page.keyboard.press("Escape"):
        unpin(page)
        page.hover("h1")
        assert lit(page) == ""
        point_at(page, "math 0", "exp2")
        click(page)


def test_no_axis_label_is_cut_short(page_of):
    page = page_of(attention_plan())
    overhangs = page.evaluate(
        """() => Array.from({ length: 40 }, (_, step) => {
            show(10000 + 50 * step, 10000);
            const labels = [...document.querySelectorAll("#axis span")].map(x => x.getBoundingClientRect().right);
            return Math.max(...labels) - canvas.getBoundingClientRect().right;
        })"""
    )
    assert -10 < max(overhangs) <= 0.5


@pytest.mark.parametrize(("width", "height"), [(1280, 400), (420, 500)])
def test_the_tip_stays_in_the_window(page_of, width, height):
    page = page_of(attention_plan(causal=True))
    page.set_viewport_size({"width": width, "height": height})
    page.evaluate("const mask = boxes.find(x => x.label.includes('minimum')); show(mask.end - 4000, 4001)")
    assert "visible(" in point_at(page, "math 0", "minimum")
    tip = page.locator("#tip").bounding_box()
    assert 0 <= tip["x"] <= width - tip["width"]
    assert 0 <= tip["y"] <= height - tip["height"]


def test_a_launch_without_work_has_a_page(page_of):
    page = page_of(rd.ops.matmul.plan(rd.spec((0, 64), rd.bfloat16), rd.spec((64, 256), rd.bfloat16)))
    assert page.inner_text("#limit") == "Speed is limited by the launch."
    assert notes(page, "track") == {}


def test_users_names_stay_text(page_of):
    plan = attention_plan()
    text = "<img src=x onerror=alert(1)></script>"
    with pytest.MonkeyPatch.context() as patch:
        for named in plan._program, plan._program.roles[0], plan._program.buffers[0], plan._program.channels[1]:
            patch.setattr(named, "name", text)
        page = page_of(plan)
    assert page.locator("img").count() == 0
    assert page.inner_text("h1") == next(iter(notes(page, "track"))) == next(iter(notes(page, "buffer"))) == text
    assert text in notes(page, "track")[text]


def test_users_text_stays_text(visit, tmp_path):
    text = "</script><script>document.title = 'run'</script><b>TIMELINE_DATA & ü"
    plan = kernel_from(f"def f(x, out):\n    out[:] = x[:] * 2  # {text}\n").compile(small(256), blank(256))
    plan.timeline(tmp_path / "page.html")
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{plan._repr_html_()}", encoding="utf-8")
    for name in "page.html", "cell.html":
        page = visit(tmp_path / name)
        assert text in page.inner_text("body")
        assert page.title() != "run"


def test_a_chrome_trace(tmp_path):
    attention_plan().timeline(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = {event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"}
    products = [event for event in events if event["ph"] == "X" and event["tid"] == threads["matrix unit"]]
    assert {event["name"] for event in products} == {"128 x 128 x 128 product"}
    assert all(event["dur"] >= 512 and "forward.py:" in event["args"]["lines"][0] for event in products)
