import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import advgeom as ag
from advgeom import report

STORED = Path(__file__).parents[1] / "stored"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking \
--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
MEASURE = """<script>onload = () => document.body.textContent = JSON.stringify(
[...document.querySelectorAll("iframe")].map(
  ({name, contentDocument: page}) => ({
    name,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    pictures: page.images.length,
    broken: [...page.images].filter(image => !image.naturalWidth || !image.width).length,
    lost: [...page.links].filter(link => !page.getElementById(link.hash.slice(1))).length,
  })))</script>"""


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_every_report_fits_a_phone_and_a_desktop_and_shows_its_pictures(tmp_path):
    frames = []
    for kind in ("audit", "comparison", "neurons", "proximity", "selectivity"):
        page = report.page(ag.load(STORED / f"{kind}-1.safetensors"))
        (tmp_path / f"{kind}.html").write_text(page, encoding="utf-8")
        frames += [f'<iframe name="{kind} {w}" src="{kind}.html" width="{w}"></iframe>' for w in (360, 1300)]
    (index := tmp_path / "index.html").write_text("".join(frames) + MEASURE)
    command = [BROWSER, *FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", index.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    pages = json.loads(re.search(r"<body>(.*)</body>", shown, re.S)[1])
    assert len(pages) == len(frames)
    assert [p for p in pages if p["overflow"] or p["broken"] or p["lost"] or not p["pictures"]] == []
