import csv
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from orthores import InputError, load_runs
from orthores.cli import main
from orthores.reports import write_report
from orthores.reports.table import Table, to_latex, to_markdown
from tests.reports.synthetic import vit_sites, write_manifest, write_run

SAMPLE = Path(__file__).parents[1] / "samples" / "sweep_v1"
ODD = '=1+1 <script>alert("x")</script> $\\frac$ 5% a|b & _직교_'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_odd_names_stay_text_on_a_self_contained_page(tmp_path):
    write_run(tmp_path / "a", sites=vit_sites(1))
    write_manifest(tmp_path, ODD, [("a", ODD, ODD, 0), ("b", ODD, "never ran", 0)])
    page = Page(write_report(tmp_path))
    report = tmp_path / "report"

    assert ODD in page.text and "seed 0 missing" in page.text
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(images) == 3 and all(image.startswith("data:image/png;base64,") for image in images)
    links = {a["href"] for tag, a in page.tags if tag == "a" and not a["href"].startswith("#")}
    assert links | {"index.html"} == {path.name for path in report.iterdir()}
    assert (report / "figure3.pdf").read_bytes().startswith(b"%PDF")
    assert (report / "figure3.png").read_bytes().startswith(b"\x89PNG")
    with (report / "scores.csv").open(encoding="utf-8") as file:
        assert next(csv.DictReader(file))["Arm"] == f"'{ODD}"


def test_markdown_and_latex_escape():
    table = Table("t", "T", "C.", [{"a_b": "[x](y) <b>|*$_", "n": 1}, {"a_b": "\\input{f}%#&~^\n"}])
    assert to_markdown(table).splitlines()[2:5] == [
        "| a_b | n |",
        "|---|--:|",
        r"| [x\](y) \<b\>\|\*\$\_ | 1 |",
    ]
    latex = to_latex(table)
    assert r"{[}x](y) \textless{}b\textgreater{}\textbar{}{*}\$\_ & 1 \\" in latex
    assert r"\textbackslash{}input\{f\}\%\#\&\textasciitilde{}\textasciicircum{} &  \\" in latex


def test_a_new_report_removes_only_the_old_ones_files(tmp_path):
    runs, out = tmp_path / "runs", tmp_path / "out"
    metrics = write_run(runs / "a") / "metrics.csv"
    write_report(runs, out=out)
    assert (out / "curves.png").exists() and not (runs / "report").exists()
    (out / "mine.png").touch()
    metrics.unlink()
    assert "metrics.csv is missing" in Page(write_report(runs, out=out)).text
    assert [path.name for path in out.glob("*.png")] == ["mine.png"]

    (out / "index.html").write_text("my site")
    with pytest.raises(InputError, match="would be overwritten"):
        write_report(runs, out=out)


def test_live_and_damaged_runs(tmp_path):
    live = write_run(tmp_path / "live", status="running", sites=vit_sites(1))
    with (live / "metrics.csv").open("a") as file:
        file.write("1020,train/loss,0.")
    (write_run(tmp_path / "fresh", seed=1, status="running") / "metrics.csv").unlink()
    (write_run(tmp_path / "garbled", seed=2) / "metrics.csv").write_text("step,tag,value\nx,y,z\n")
    (write_run(tmp_path / "cut", seed=3) / "result.json").write_text("{")
    with pytest.warns(UserWarning, match="cut/result.json: not valid JSON"):
        runs = load_runs(tmp_path)
    with pytest.warns(UserWarning, match="garbled/metrics.csv cannot be read"):
        assert runs.metrics["step"].max() == 1000
    assert list(runs.results["status"]) == ["running", "running", "done"]
    assert list(runs.transitions["site"]) == vit_sites(1)


def test_a_folder_of_sweeps_keeps_them_apart(tmp_path):
    for name in "one", "two":
        write_run(tmp_path / name / "a")
        write_manifest(tmp_path / name, name, [("a", "", "linear", 0)])
    write_run(tmp_path / "alone")
    assert list(load_runs(tmp_path).results["group"]) == ["one", "two", "vit_nano/digits"]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [(None, "no runs"), ("[", "damaged"), (json.dumps({"format_version": 99}), "upgrade")],
)
def test_bad_folders(tmp_path, capsys, manifest, message):
    if manifest:
        (tmp_path / "sweep.json").write_text(manifest)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "report").exists()


def test_version_1_sample_loads():
    runs = load_runs(SAMPLE)
    assert runs.results[["arm", "status"]].to_numpy().tolist() == [
        ["linear", "done"],
        ["orthogonal", "missing"],
    ]
    assert list(runs.stream.columns) == [
        "group",
        "arm",
        "seed",
        "step",
        "site",
        "statistic",
        "value",
    ]
    assert runs.metrics.query("tag == 'val/acc1'")["value"].iloc[-1] == pytest.approx(
        runs.results["val_acc1"][0]
    )


def test_the_command_needs_neither_torch_nor_a_unicode_terminal(tmp_path):
    code = (
        "import sys; from orthores.cli import main; status = main(sys.argv[1:]); "
        "sys.exit(status or 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, "report", str(SAMPLE), "--out", str(tmp_path)]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    printed = subprocess.run(command, check=True, capture_output=True, text=True, env=env).stdout
    assert re.search(r"orthogonal +0 .*seed 0 missing", printed)
    assert (tmp_path / "representation.tex").exists()
