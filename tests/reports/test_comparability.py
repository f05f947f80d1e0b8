"""A report compares like with like, and names whatever else differs."""

import json

import numpy as np
import pytest
from scipy import stats

from orthores.reports import write_report
from orthores.reports.differences import paired_difference
from orthores.reports.discovery import read_comparison
from orthores.reports.score_tables import other_scores_table, score_table
from orthores.scores import Score
from orthores.storage.source import Source, write_source
from tests.commands import VIT, experiment_of, fit, flags
from tests.reports.synthetic import amend, judge_by, write_manifest, write_run
from tests.reports.test_scores import rows_of, scores


def with_code(folder, *texts, time=0):
    """A run that had these versions of net.py in turn."""
    sources = [Source.of({"net.py": text.encode()}) for text in texts]
    for source in sources:
        write_source(folder / "source", source)
    (folder / "launches.json").write_text(json.dumps([{"time": f"2026-01-0{time}"}]))
    return amend(folder, own_code=sources[0].digests, sources=[source.id for source in sources])


def test_three_versions_are_three_arms_in_the_order_of_their_launches(tmp_path, monkeypatch):
    for time, (name, text) in enumerate([("z", "A = 1"), ("a", "A = 2"), ("m", "A = '<b>'")]):
        with_code(write_run(tmp_path / name, score=50 + time), text, time=time)
    with_code(write_run(tmp_path / "zz", score=99), "A = 2  # again", time=5)
    found = {arm: (row["Code"], row["Δ score mean"]) for arm, row in scores(tmp_path).items()}
    assert found == {
        "Linear, code 1": ("1", ""),
        "Linear, code 2": ("2", "1.0"),
        "Linear, code 3": ("3", "2.0"),
    }
    repeat, versions = read_comparison(tmp_path).warnings
    assert "zz repeats" in repeat and "code 2 changed net.py; code 3 changed net.py" in versions

    monkeypatch.setattr("orthores.reports.report.contents", lambda found: [score_table(found)])
    page = write_report(tmp_path).read_text()
    lines = (tmp_path / "report/code.diff").read_text().splitlines()
    changed = [line for line in lines if line[1] == "A"]
    assert changed == ["-A = 1", "+A = 2", "-A = 2", "+A = '<b>'"]
    assert "+A = &#39;&lt;b&gt;&#39;" in page


def test_each_version_is_set_against_the_baseline_that_had_its_code(tmp_path):
    for version in 1, 2:
        for policy, gain in ("Linear", 0), ("Orthogonal", version):
            run = write_run(tmp_path / f"{policy}{version}", policy, score=10 * version + gain)
            with_code(run, f"A = {version}", time=version)
    rows = rows_of(score_table(read_comparison(tmp_path)))
    found = [(row["Setting"], row["Δ score mean"]) for row in rows]
    assert found == [("code 1", ""), ("code 1", "1.0"), ("code 2", ""), ("code 2", "2.0")]


@pytest.mark.parametrize(("edit", "is_absent"), [("A = 2", True), ("A = 1  # as before", False)])
def test_there_is_no_mean_over_two_versions_of_the_code(tmp_path, edit, is_absent):
    for index, text in enumerate(["A = 1", edit, edit, edit]):
        policy = ["Linear", "Orthogonal"][index // 2]
        with_code(write_run(tmp_path / str(index), policy, index % 2), text)
    rows = scores(tmp_path)
    assert ("net.py" in " ".join(read_comparison(tmp_path).warnings)) == is_absent
    assert (rows["Linear"]["Score mean"] == "") == is_absent
    assert ("Δ score mean" not in rows["Orthogonal"]) == is_absent


def test_a_run_of_two_versions_or_of_unknown_code_repeats_no_other(tmp_path):
    with_code(write_run(tmp_path / "mixed"), "A = 1", "A = 2", time=1)
    with_code(write_run(tmp_path / "pure"), "A = 2", time=2)
    write_run(tmp_path / "released")
    assert {row["Code"] for row in scores(tmp_path).values()} == {"1 then 2", "2", "unknown"}
    assert "1 of the runs recorded no code" in read_comparison(tmp_path).warnings[-1]


def test_a_lost_archive_leaves_the_edit_named(tmp_path):
    with_code(write_run(tmp_path / "a"), "A = 1")
    (archive,) = with_code(write_run(tmp_path / "b", "Orthogonal"), "A = 2").glob("source/*")
    archive.unlink()
    versions, _, lost = read_comparison(tmp_path).all_warnings()
    assert "changed net.py" in versions and str(archive) in lost


def two_arms(folder, first, second, varies=("data.root",)):
    for arm, entries in ("a", first), ("b", second):
        amend(write_run(folder / arm, score=50 + (arm == "b")), **entries)
    write_manifest(folder, "t", [("a", "", "a", 0), ("b", "", "b", 0)], varies=list(varies))


TRAITS = {
    "validation data": lambda n: {"basis": {"validation": n}},
    "starting weights": lambda n: {"init_from": {"sha256": n}},
    "input files": lambda n: {"input_files": {"/teacher": n}},
    "number of steps": lambda n: {"steps": int(n)},
}


@pytest.mark.parametrize("name", TRAITS)
def test_what_differs_unasked_is_named(tmp_path, name):
    two_arms(tmp_path, TRAITS[name]("1"), TRAITS[name]("2"))
    row = scores(tmp_path)["b"]
    assert f"the {name} differ" in row["Absent because"] and "Δ score mean" not in row


def test_a_length_that_the_study_asks_for_is_not_named(tmp_path):
    arms = ({"steps": n, "settings": {"trainer.max_steps": n}} for n in (1, 2))
    two_arms(tmp_path, *arms, varies=["trainer.max_steps"])
    assert not read_comparison(tmp_path).warnings


def test_runs_of_a_release_are_not_paired_across_data(tmp_path):
    two_arms(tmp_path, *({"settings": {"data.fingerprint": name}} for name in "xy"))
    assert "Δ score mean" not in scores(tmp_path)["b"]


def test_between_tokenizers_the_difference_is_in_bits_per_byte(tmp_path):
    two_arms(tmp_path, *({"basis": {"tokenizer": n, "validation": n, "text": "t"}} for n in "xy"))
    loss, per_byte = Score("loss", "min"), Score("bits_per_byte", "min")
    for arm, nats, bits in ("a", 2, 3), ("b", 5, 2.5):
        judge_by(tmp_path / arm, {loss: (9, nats), per_byte: (9, bits)})
    row, found = scores(tmp_path)["b"], read_comparison(tmp_path)
    assert (row["Measure"], row["Δ score mean"]) == ("bits_per_byte ↓", "-0.5")
    assert "Δ score mean" not in rows_of(other_scores_table(found))[1]


def basis_of(*args):
    return experiment_of(*args, weights=False).summary.basis


def test_a_text_is_known_under_any_tokenizer_unless_a_cap_cuts_it_elsewhere(tmp_path):
    for name in "日本語", "本日語":
        (tmp_path / f"{name}.txt").write_text(name * 400, "utf-8")

    def basis(name="日本語", **options):
        data = {"name": "text", "root": tmp_path / f"{name}.txt", "context": 8, "batch_size": 2}
        given = flags({f"data.{key}": value for key, value in (data | options).items()})
        return basis_of("--model.arch=gpt_nano", *given)

    plain, characters = basis(), basis(tokenizer="characters")
    assert plain == basis(context=4)
    assert (
        plain["documents"] == characters["documents"]
        and plain["tokenizer"] != characters["tokenizer"]
    )
    assert (
        basis(val_tokens=50)["documents"]
        != basis(val_tokens=50, tokenizer="characters")["documents"]
    )
    for other in basis("本日語"), basis(val_fraction=0.2):
        assert (
            other["documents"] != plain["documents"] and other["validation"] != plain["validation"]
        )


def test_fewer_training_images_leave_the_validation_set_the_same(tmp_path):
    recorded = fit(tmp_path, *VIT, "--trainer.max_epochs=1")["basis"]
    assert recorded == basis_of(*VIT, "--data.subset=32") != basis_of(*VIT, "--data.val_subset=20")


def test_equal_differences_give_no_interval():
    found = paired_difference({0: 50.1, 1: 70.1, 2: 90.1}, {0: 50.0, 1: 70.0, 2: 90.0})
    assert len(set(found.gaps)) > 1  # by rounding
    assert (found.mean, found.interval, found.detectable) == (pytest.approx(0.1), None, None)


@pytest.mark.parametrize(("seeds", "comparisons"), [(2, 1), (2, 199), (3, 1), (5, 5), (200, 1)])
def test_the_detectable_difference_is_found_four_times_in_five(seeds, comparisons):
    random = np.random.default_rng(0)
    gaps = random.normal(size=seeds)
    found = paired_difference(dict(enumerate(gaps)), dict.fromkeys(range(seeds), 0), comparisons)
    studies = random.normal(found.detectable, gaps.std(ddof=1), (10_000, seeds))
    shown = stats.ttest_1samp(studies, 0, axis=1).pvalue < 0.05 / comparisons
    assert shown.mean() == pytest.approx(0.8, abs=0.015)
