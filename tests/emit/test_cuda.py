import runpy

from support import blank, small


def test_names_and_paths_stay_text(tmp_path, device):
    folder = tmp_path / 'odd "name" \\ */ é??'.replace("/", "")
    folder.mkdir()
    (folder / "k.py").write_text(
        "import raddle as rd\n"
        "@rd.kernel\n"
        "def größe(float, λ):\n"
        "    lane = warp = float[:] * 2\n"
        "    λ[:] = lane + warp\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    plan = device.check(runpy.run_path(str(folder / "k.py"))["größe"], small(40), blank(40))
    assert plan.binary.startswith(b"\x7fELF")
    assert "#line 4" in plan.source
    assert "lane_1" in plan.source
