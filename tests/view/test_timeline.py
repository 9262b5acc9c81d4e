import json
import re
import shutil

import pytest
from support import blank, kernel_from, small

import raddle as rd


def attention_plan():
    return rd.ops.attention.plan(*[rd.spec((4, 4096, 16, 128), rd.bfloat16)] * 3)


@pytest.fixture
def visit():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        page, faults = driver.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))
        yield lambda path: page.goto(path.as_uri()) and page
        assert faults == []


def point_at(page, owner, label):
    """Moves the mouse to the longest such span in view, and returns the tip."""
    x, y = page.evaluate(
        """([owner, label]) => {
            const length = box => box.span[1] - box.span[0], frame = canvas.getBoundingClientRect();
            const [box] = boxes.filter(x => x.owner.startsWith(owner) && x.span[3].includes(label))
                .filter(x => x.span[0] >= from && x.span[1] <= to).sort((a, b) => length(b) - length(a));
            return [frame.x + toX(box.span[0] + length(box) / 2), frame.y + box.y + box.h / 2];
        }""",
        [owner, label],
    )
    page.mouse.move(x, y)
    return page.inner_text("#tip")


def shown(page):
    return [int(number.replace(",", "")) for number in re.findall(r"[\d,]+", page.inner_text("#range"))]


def test_the_page_in_a_browser(visit, tmp_path):
    attention_plan().timeline(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert page.evaluate("data.lanes.map(lane => lane.name)") == ["loader", "math 0", "math 1", "L2", "matrix unit"]
    assert "Modelled" in page.inner_text("p")
    whole = shown(page)
    page.click("#in")
    page.mouse.move(700, 200)
    page.mouse.wheel(0, -600)
    page.wait_for_function(f"to - from < {whole[1] / 4}")
    assert re.search(r"(?s)math 1: .*exp2.*forward.py:\d+ +p = rd.exp2", point_at(page, "math 1", "exp2"))
    assert any("p = rd.exp2" in line for line in page.locator("#source .lit").all_inner_texts())
    assert "waits for an empty slot of k" in point_at(page, "loader", "slot of k")
    assert "v, slot 1" in point_at(page, "bytes", "v, slot 1")
    before = shown(page)
    page.mouse.down()
    page.mouse.move(100, 200)
    page.mouse.up()
    assert shown(page)[0] > before[0]
    page.click("#all")
    assert shown(page) == whole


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
