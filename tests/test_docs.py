"""The manual's links lead somewhere, and its first examples give what it shows."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from support.mounts import CHUNKFS, unmount

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert [page for page in others if f"({page.relative_to(ROOT)})" not in readme.read_text()] == []


def test_the_readme_shows_what_its_commands_print(tmp_path):
    (transcript,) = blocks("README.md", "console")
    lines = transcript.replace("/tmp/", f"{tmp_path}/").splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    environment = os.environ | {"PATH": f"{Path(CHUNKFS).parent}:{os.environ['PATH']}"}
    try:
        printed = subprocess.check_output(["sh", "-ec", script], cwd=ROOT, env=environment, text=True, timeout=60)
    finally:
        unmount(tmp_path / "tissue.n5")
    assert printed.split() == " ".join(line for line in lines if not line.startswith("$ ")).split()


def test_the_python_recipes_read_the_same_section(mount, monkeypatch):
    monkeypatch.chdir(ROOT)
    n5, zarr = mount("examples/webknossos"), mount("examples/webknossos", "--layout", "zarr3")

    def section(code):
        exec(code.replace("/tmp/tissue.n5", str(n5)).replace("/tmp/tissue.ome.zarr", str(zarr)), names := {})
        return names["section"]

    ours = section(*blocks("README.md", "python"))
    tensorstore, *z_first = map(section, blocks("docs/readers.md", "python"))
    assert ours.any()
    assert len(z_first) == 6
    for other in [tensorstore, *(each.T for each in z_first)]:
        assert other.tolist() == ours.tolist()
