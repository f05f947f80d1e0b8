"""Figures for a paper's main text show the chosen runs, at the chosen size."""

import re

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from orthores.cli import main
from orthores.reports import draw_figure, write_report
from orthores.residual.statistics import BASIC
from tests.commands import refusal
from tests.reports.synthetic import STEPS, vit_sites, write_run

SCORES = {"Linear": [50, 51, 53], "Orthogonal": [51, 53, 53.5], "GramSchmidt": [49, 51, 52]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`mine` is 10 * block + seed at MLP sites at the last step, reached in a line from 0."""
    root = tmp_path_factory.mktemp("runs")
    for policy, scores in SCORES.items():
        for seed, score in enumerate(scores):
            run = write_run(root / f"{policy}{seed}", policy, seed, score, sites=vit_sites(7))
            with (run / "stream.csv").open("a") as file:
                for block in range(7):
                    values = (10 * block + seed) * STEPS / 1000
                    rows = zip(STEPS, values, strict=True)
                    file.writelines(f"{s},blocks.{block}.mlp,mine,{v}\n" for s, v in rows)
    return root


def test_the_command_draws_the_chosen_arms_and_blocks_at_the_exact_width(runs, tmp_path, capsys):
    choices = "--arms Orthogonal Linear --labels $ours$ plain --blocks 1 5 --site_kinds mlp"
    command = ["figure", str(runs), "steps", *choices.split(), "--width=3"]
    assert main([*command, f"--out={tmp_path}/new/a.png"]) == 0
    assert "Each arm has 3 seeds" in capsys.readouterr().out
    assert Image.open(tmp_path / "new/a.png").width == 900

    figure = draw_figure(
        runs,
        "steps",
        out=tmp_path / "a.pdf",
        arms=["Orthogonal", "Linear"],
        labels=["$ours$", "plain"],
        blocks=[1, 5],
        site_kinds=["mlp"],
        statistics=["mine"],
    )
    assert re.search(rb"/MediaBox \[ 0 0 234 ", (tmp_path / "a.pdf").read_bytes())
    assert [text.get_text() for text in figure.legends[0].texts[:2]] == [r"\$ours\$", "plain"]
    assert [axes.get_title() for axes in figure.axes] == ["Block 1", "Block 5"]
    assert [line.get_ydata()[-1] for line in figure.axes[1].lines] == [51, 51]


def test_equal_lines_differ_in_grey_and_keep_their_look_in_any_selection(runs):
    every = draw_figure(runs, "steps", blocks=[0], statistics=["cos"]).axes[0].lines[:3]
    assert len({line.get_marker() for line in every}) == 3
    assert len({str(line._unscaled_dash_pattern) for line in every}) == 3
    marked = [point for line in every for point in line.get_markevery()]
    assert len(set(marked)) == len(marked) == 9
    alone = draw_figure(runs, "steps", arms=["GramSchmidt"], blocks=[0]).axes[0].lines[0]
    assert (alone.get_color(), alone.get_marker()) == (every[1].get_color(), every[1].get_marker())


def test_depth_and_heat_map_hold_the_means_over_seeds(runs):
    choice = {"arms": ["Linear"], "statistics": ["mine"], "site_kinds": ["mlp"]}
    depth = draw_figure(runs, "depth", step=510, **choice)
    assert depth.axes[0].lines[0].get_xydata().tolist() == [[b, 5 * b + 0.5] for b in range(7)]
    assert "at step 500" in depth.get_label()
    cells = draw_figure(runs, "heatmap", **choice).axes[0].collections[0].get_array()
    assert cells.data == pytest.approx(np.outer(10 * np.arange(7) + 1, STEPS / 1000))


def test_each_of_our_statistics_has_a_symbol_of_its_own_for_a_label(tmp_path):
    names = [*BASIC, "update_norm", "update_cos", "parallel_share", "cos.cls", "x_norm_sq.others"]
    run = write_run(tmp_path / "run", sites=vit_sites(1))
    rows = [f"{step},blocks.0.mlp,{name},1\n" for step in STEPS for name in names]
    (run / "stream.csv").write_text("".join(["step,site,statistic,value\n", *rows]))
    figure = draw_figure(tmp_path, "depth", statistics=names)
    labels = dict(zip(names, (axes.get_ylabel() for axes in figure.axes), strict=True))
    assert len(set(labels.values())) == len(names)
    assert all(label.startswith("$") for label in labels.values())
    assert labels["f_par_norm"] == r"$\Vert f_\parallel\Vert$"
    assert labels["cos.cls"] == "$\\cos(x, f)$\nclass token"
    assert "y is the site's output" in figure.get_label()


def test_leaving_arms_out_does_not_narrow_an_interval(runs):
    (axes,) = draw_figure(runs, "differences", arms=["Orthogonal"]).axes
    _zero, seeds, interval, mean = (line.get_xdata() for line in axes.lines)
    expected = stats.ttest_rel(SCORES["Orthogonal"], SCORES["Linear"]).confidence_interval(0.975)
    assert list(seeds) == [1, 2, 0.5] and mean == pytest.approx(3.5 / 3)
    assert interval == pytest.approx(tuple(expected))
    assert axes.get_xlabel() == "Δ top-1 (%) from Linear\nhigher is better"


def test_score_against_time_says_which_arm_is_incomplete(tmp_path):
    write_run(tmp_path / "l0"), write_run(tmp_path / "l1", seed=1, score=60)
    slower = write_run(tmp_path / "o", "Orthogonal") / "metrics.csv"
    slower.write_text(slower.read_text().replace("seconds,10.0", "seconds,12.0"))
    figure = draw_figure(tmp_path, "time")
    points = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert points == [[[5, 27.5], [10, 55]], [[5, 25], [12, 50]]]
    assert [t.get_text() for t in figure.legends[0].texts] == ["Linear", "Orthogonal (n = 1 of 2)"]


def test_a_confounded_comparison_is_not_drawn_and_several_settings_need_a_choice(tmp_path, capsys):
    write_run(tmp_path / "a/l")
    write_run(tmp_path / "a/o", "Orthogonal", settings={"optimizer.lr": 0.5})
    with pytest.warns(UserWarning, match="optimizer.lr is 0.5"):
        assert "nothing to draw" in refusal(capsys, "figure", tmp_path / "a", "differences")
    write_run(tmp_path / "b", settings={"data.name": "cifar10"})
    assert "vit_nano/digits, vit_nano/cifar10" in refusal(capsys, "figure", tmp_path, "time")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("bars", "choose from steps, depth"),
        ("steps --arms linear", "choose from Linear, GramSchmidt, Orthogonal"),
        ("steps --arms Linear --labels a b", "one label for each"),
        ("steps --arms Linear --blocks 7", "no block is 7"),
        ("depth --arms Linear --statistics norm", "no statistic is 'norm'"),
        ("depth --arms Linear --step 2000", "from 0 to 1000"),
        ("time --blocks 1", "no use for blocks"),
        ("time --width 85", "inches"),
        ("time --out a.docx", "ends in .pdf"),
        ("differences --arms Linear", "nothing to draw"),
    ],
)
def test_bad_choices_are_named(runs, capsys, args, cause):
    assert cause in refusal(capsys, "figure", runs, *args.split())
    assert not (runs / "figures").exists()


def test_an_arm_that_diverged_or_lacks_curves_is_never_dropped_in_silence(tmp_path):
    for seed in 0, 1:
        write_run(tmp_path / f"l{seed}", "Linear", seed, sites=vit_sites(2) if seed else ())
        write_run(tmp_path / f"o{seed}", "Orthogonal", seed, sites=vit_sites(2))
        write_run(tmp_path / f"r{seed}", "ReZero", seed, status="diverged")
    (axes,) = draw_figure(tmp_path, "differences").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["Orthogonal", "ReZero"]
    assert [text.get_text() for text in axes.texts] == ["ReZero diverged in 2 of 2 seeds"]
    with pytest.warns(UserWarning, match="no run of ReZero"):
        depth = draw_figure(tmp_path, "depth")
    assert [t.get_text() for t in depth.legends[0].texts] == ["Linear (n = 1 of 2)", "Orthogonal"]
    assert "1 or 2 seeds. There is nothing to draw for ReZero." in depth.get_label()


def test_depth_shows_an_arm_at_one_step_and_says_which(tmp_path):
    write_run(tmp_path / "l", sites=vit_sites(2))
    stream = write_run(tmp_path / "o", "Orthogonal", sites=vit_sites(2)) / "stream.csv"
    stream.write_text(re.sub(r"(\n1000,blocks.1.mlp,cos,).*", r"\1nan", stream.read_text()))
    figure = draw_figure(tmp_path, "depth", statistics=["cos"], site_kinds=["mlp"])
    assert list(figure.axes[0].lines[1].get_ydata()) == [-980 / 4000] * 2
    names = [text.get_text() for text in figure.legends[0].texts]
    assert names == ["Linear at step 1000", "Orthogonal at step 980"]


def test_the_report_of_deep_models_has_them_even_at_unequal_depths(tmp_path):
    for policy, depth in ("Linear", 7), ("Orthogonal", 3):
        write_run(tmp_path / policy, policy, sites=[f"blocks.{b}.conv" for b in range(depth)])
    figures = {path.stem for path in write_report(tmp_path).parent.glob("*.pdf")}
    assert {"differences", "depth", "heatmap"} <= figures


def test_the_caption_names_the_setting_and_the_figure_does_not(tmp_path):
    write_run(tmp_path / "a"), write_run(tmp_path / "b", settings={"data.name": "cifar10"})
    figure = draw_figure(tmp_path, "time", setting="vit_nano/cifar10")
    assert figure.get_label().endswith("The setting is vit_nano/cifar10.")
    assert not figure.legends[0].get_title().get_text()
