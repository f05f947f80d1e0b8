import itertools
import json
from collections import Counter

import matplotlib.style
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb

from orthores.reports import style
from orthores.reports.discovery import read_comparison
from orthores.reports.learned_figure import learned_figure
from orthores.reports.paper.option_figures import option_plots
from orthores.reports.score_figures import curve_figure
from orthores.reports.statistic_figures import statistic_figures
from orthores.reports.stream_figures import figure3
from orthores.reports.streams import Sites, read_streams, site_names
from orthores.reports.transitions import transition_table
from tests.reports.synthetic import STEPS, vit_sites, write_run


def draw(root):
    (group,) = read_comparison(root).groups
    streams = read_streams(group)
    with matplotlib.style.context(style.RC):
        return figure3("figure3", Sites(group, streams, site_names(streams))).figure, group, streams


def test_figure3_draws_the_runs(tmp_path):
    for seed, peak in enumerate([200, 280]):
        write_run(tmp_path / f"l{seed}", "Linear", seed, sites=vit_sites(2), peak=peak)
        write_run(tmp_path / f"o{seed}", "Orthogonal", seed, sites=vit_sites(2), peak=None)
    write_run(tmp_path / "l2", "Linear", 2, sites=vit_sites(2), peak=900, status="diverged")
    figure, group, streams = draw(tmp_path)

    mlp, _, attention = figure.axes[:3]
    assert mlp.get_ylabel().startswith("MLP") and attention.get_ylabel().startswith("Attention")
    assert mlp.get_position().y0 > attention.get_position().y1
    linear, orthogonal = mlp.lines
    assert [np.argmax(to_rgb(line.get_color())) for line in (linear, orthogonal)] == [0, 2]
    seeds = np.array([1 + STEPS / peak * np.exp(1 - STEPS / peak) for peak in (200, 280)])
    assert linear.get_ydata() == pytest.approx(seeds.mean(0))
    band_top = mlp.collections[0].get_paths()[0].vertices[:, 1].max()
    assert band_top == pytest.approx((seeds.mean(0) + seeds.std(0, ddof=1)).max())
    (arrow,) = mlp.texts
    assert arrow.xy[0] == pytest.approx(240, abs=20)
    assert figure.axes[4].lines[0].get_ydata() == pytest.approx(-STEPS / 4000)
    assert figure.legends[0].texts[0].get_text() == "Linear (n = 2 of 3)"

    table = transition_table("t", group, [(s.arm, s.transitions) for s in streams])
    assert table.texts[1] == ["blocks.0.attn", "Orthogonal", "0 of 2", "none", "–"]
    first = table.rows[0]
    assert first["Step"].parts == pytest.approx({"mean": 240, "std": 57}, abs=20)
    assert first["Fall (%)"].parts["mean"] == pytest.approx(100 - 50 * seeds[:, -1].mean(), abs=1)


def test_unfinished_runs_are_drawn_and_say_so(tmp_path):
    write_run(tmp_path / "run", status="interrupted", sites=vit_sites(1))
    figure, *_ = draw(tmp_path)
    assert figure.legends[0].texts[0].get_text() == "Linear (n = 1, unfinished)"


def test_the_clock_is_relative_to_the_baseline(tmp_path):
    write_run(tmp_path / "l")
    slower = write_run(tmp_path / "o", "Orthogonal") / "metrics.csv"
    slower.write_text(slower.read_text().replace("seconds,10.0", "seconds,12.0"))
    by_clock = curve_figure("curves", read_comparison(tmp_path).groups[0]).figure.axes[3]
    assert [list(line.get_xdata()) for line in by_clock.lines] == [[50, 100], [50, 120]]


@pytest.mark.parametrize(
    ("sites", "widths"),
    [
        (vit_sites(12), [6] * 4),
        ([f"blocks.{block}.conv" for block in range(33)], [6, 6, 6, 6, 6, 3]),
        ([f"blocks.{block}.conv" for block in range(8)], [4, 4]),
        (["first", "second"], [2]),
    ],
    ids=["vit_b", "resnetv2_101", "resnetv2_18", "other names"],
)
def test_deep_models_wrap(tmp_path, sites, widths):
    run = write_run(tmp_path / "run", sites=sites)
    add_to_stream(run, {(site, "cos"): number for number, site in enumerate(sites)})
    figure, *_ = draw(tmp_path)
    rows = Counter(axes.get_subplotspec().rowspan.start for axes in figure.axes)
    assert list(rows.values()) == 2 * widths
    ends = [axes.lines[0].get_ydata()[-1] for axes in figure.axes[len(sites) :]]
    assert sorted(ends) == list(range(len(sites)))


@pytest.mark.parametrize(
    "sites",
    [
        [f"blocks.{block}.conv" for block in range(7)],
        [
            "null",
            "$x^$",
            *(f"model.diffusion_backbone.decoder.layers.{i}.cross_attention" for i in range(5)),
        ],
    ],
    ids=["blocks", "other names"],
)
def test_no_panel_overlaps_another_or_leaves_the_figure(tmp_path, sites):
    for policy in "Linear", "Orthogonal", "a policy with a name that goes on and on and on":
        write_run(tmp_path / policy, policy, sites=sites)
    figure, *_ = draw(tmp_path)
    assert len(figure.axes) == 2 * len(sites)
    renderer = FigureCanvasAgg(figure).get_renderer()
    figure.draw_without_rendering()
    boxes = [
        part.get_tightbbox(renderer) for part in (*figure.axes, *figure.texts, *figure.legends)
    ]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def keep_steps(folder, steps):
    header, *lines = (folder / "stream.csv").read_text().splitlines()
    kept = [line for line in lines if int(line.partition(",")[0]) in steps]
    (folder / "stream.csv").write_text("\n".join([header, *kept, ""]))
    result = json.loads((folder / "result.json").read_text()) | {"steps": max(steps)}
    (folder / "result.json").write_text(json.dumps(result))


def test_seeds_of_other_intervals_and_lengths_keep_their_curve_and_say_so(tmp_path):
    begun = {"sites": vit_sites(1), "status": "interrupted"}
    keep_steps(write_run(tmp_path / "0", **begun), range(0, 1001, 40))
    keep_steps(write_run(tmp_path / "1", seed=1, **begun), range(0, 601, 60))
    figure, *_ = draw(tmp_path)
    steps, cosines = figure.axes[2].lines[0].get_data()
    assert list(steps) == sorted({*range(0, 601, 40), *range(0, 601, 60)})
    assert cosines == pytest.approx(-steps / 4000)
    assert figure.legends[0].texts[0].get_text() == "Linear (n = 2, unfinished, to the shortest)"


def test_too_few_points_are_not_called_no_transition(tmp_path):
    keep_steps(write_run(tmp_path / "run", sites=vit_sites(1)), range(0, 1001, 200))
    _, group, streams = draw(tmp_path)
    table = transition_table("t", group, [(s.arm, s.transitions) for s in streams])
    assert table.rows[0]["Step"].text == "too few points"


def test_a_value_at_which_every_seed_diverged_stays_on_the_plot(tmp_path):
    for eps, status in (1e-8, "diverged"), (1e-6, "done"), (1e-4, "done"):
        settings = {"model.policy.eps": eps}
        write_run(tmp_path / str(eps), f"Orthogonal(eps={eps})", status=status, settings=settings)
    (plot,) = option_plots("", read_comparison(tmp_path).groups[0])
    axes = plot.figure.axes[0]
    assert [(text.get_position()[0], text.get_text()) for text in axes.texts] == [
        (1e-8, "1 diverged")
    ]
    assert axes.get_xlim()[0] <= 1e-8 and "seed 0 diverged" in plot.caption


def add_to_stream(folder, values):
    """`values` maps (site, statistic) to its value at the last step, reached in a line from 0."""
    with (folder / "stream.csv").open("a") as file:
        for (site, name), last in values.items():
            file.writelines(f"{step},{site},{name},{last * step / 1000}\n" for step in STEPS)
    return folder


def test_further_statistics_are_drawn_by_step_and_by_site(tmp_path):
    for seed in 0, 1:
        values = {("in", "mine"): 1 + seed, ("out", "mine"): 5 + seed}
        values |= {("out", "mine.cls"): 9, ("out", "mine.patches"): 4}
        add_to_stream(write_run(tmp_path / str(seed), seed=seed, sites=["in", "out"]), values)
    _, group, streams = draw(tmp_path)
    further, apart = statistic_figures("", group, streams)
    by_step, by_site = further.figure.axes
    assert by_step.lines[0].get_ydata() == pytest.approx(3.5 * STEPS / 1000)
    assert list(by_site.lines[0].get_ydata()) == [1.5, 5.5]
    assert [label.get_text() for label in by_site.get_xticklabels()] == ["in", "out"]
    ends = [line.get_xydata().tolist() for line in apart.figure.axes[1].lines]
    assert ends == [[[1, 9]], [[1, 4]]] and "being trained" not in further.caption


def test_a_vector_parameter_is_drawn_with_its_spread_at_sites_of_any_name(tmp_path):
    gate = {"": 0, ".min": -0.1, ".max": 0.08, ".std": 0.07}
    run = write_run(tmp_path / "run", sites=["mixer"])
    add_to_stream(run, {("mixer", f"policy_gate{end}"): last for end, last in gate.items()})
    _, group, streams = draw(tmp_path)
    axes, _colour_bar = learned_figure("learned", group, streams).figure.axes
    assert [line.get_ydata()[-1] for line in axes.lines] == pytest.approx([0, -0.1, 0.08])


def test_a_kind_of_site_without_the_parameter_gets_no_panel(tmp_path):
    run = write_run(tmp_path / "run", sites=vit_sites(1))
    add_to_stream(run, {("blocks.0.mlp", "policy_gate"): 1})
    _, group, streams = draw(tmp_path)
    figure = learned_figure("learned", group, streams).figure
    axes, _colour_bar = figure.axes
    assert axes.get_title().endswith("MLP sites")
    figure.savefig(tmp_path / "learned.png")  # the layout copes with the gap


def test_a_users_own_averaging_callback_is_named_in_the_caption(tmp_path):
    settings = {"trainer.callbacks": [{"class_path": "mine.Polyak"}]}
    with (write_run(tmp_path / "run", sites=["a"], settings=settings) / "metrics.csv").open(
        "a"
    ) as file:
        file.write("0,stream/before_averaging,1\n")
    _, group, streams = draw(tmp_path)
    assert (
        "weights being trained"
        in figure3("figure3", Sites(group, streams, site_names(streams))).caption
    )
