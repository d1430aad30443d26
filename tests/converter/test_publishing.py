"""Several mixes in one run, and the report on them."""

import os
import re
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import qcandle
from qcandle import QcandleError
from qcandle.cli import main
from qcandle.measure import chart, perplexity, texts
from qcandle.quant import quantizer
from tests.support import files, oracles

MIXES = ["Q8_0", "Q4_0", "Q5_0"]


@pytest.fixture
def source(tmp_path):
    folder = files.checkpoint(tmp_path / "m", context=64)
    (folder / "README.md").write_text("---\nlicense: mit\nlanguage: no\ntags: [onnx, tiny]\n---\n")
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(np.random.default_rng(0).choice(list("ab cdefgh"), 700)))
    return tmp_path / "text.txt"


def calls(monkeypatch, owner, name):
    """The arguments of each later call."""
    seen, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **more: seen.append(arguments) or function(*arguments, **more))
    return seen


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tables(card):
    """Each as {first cell: {column: cell}}, through a Markdown parser."""
    page = ElementTree.fromstring(f"<p>{MarkdownIt().enable('table').render(card.text)}</p>")
    found = ([["".join(cell.itertext()) for cell in row] for row in table.iter("tr")] for table in page.iter("table"))
    return [{row[0]: dict(zip(header, row, strict=True)) for row in rows} for header, *rows in found]


@pytest.mark.parametrize("options", [{}, {"split_size": 30_000}, {"calibrate": True, "calibration_tokens": 512}])
def test_files_written_together_equal_those_written_alone(source, tmp_path, monkeypatch, options):
    monkeypatch.setattr("qcandle.converter.writer.SLAB", 5000)
    together = qcandle.convert(source, tmp_path / "together", ["Q4_0", "F16", "Q5_0"], **options)
    alone = [
        qcandle.convert(
            source, f"{tmp_path}/alone/", mix, **({} if mix == "F16" and "calibrate" in options else options)
        )
        for mix in ("Q4_0", "F16", "Q5_0")
    ]
    assert [path.name for path in together] == [path.name for path in alone]
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")


def test_a_matrix_is_quantized_once_for_each_type(source, tmp_path, monkeypatch):
    seen = calls(monkeypatch, quantizer, "quantize_rows")
    qcandle.convert(source, tmp_path / "out", MIXES)  # each has the output matrix in Q8_0
    counts = Counter((values.tobytes(), format.name) for values, format, _ in seen)
    assert len(counts) == 3 * 15 + 1 and set(counts.values()) == {1}


def test_if_one_mix_fails_none_is_written(tmp_path):
    def edit(arrays, config):
        arrays["lm_head.weight"][0, 0] = 99840

    with pytest.raises(QcandleError, match="F16 cannot hold"):
        qcandle.convert(files.checkpoint(tmp_path / "m", edit=edit), tmp_path / "out", ["BF16", "F16"])
    assert not os.listdir(tmp_path / "out")


def test_the_card_has_the_figures_of_perplexity_and_the_reference_runs_once(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        texts, "read", lambda *arguments, read=texts.read, **more: read(*arguments, **more | {"most": 2})
    )
    scored, out = calls(monkeypatch, perplexity, "scored_logits"), tmp_path / "out"
    flags = ["--name", "<b>A | *B*", "--metadata", "general.source.repo_url=https://huggingface.co/me/m", "--report"]
    assert main(["convert", str(source), "-q", ",".join([*MIXES, "BF16"]), "-o", str(out), *flags]) == 0
    assert len(scored) == 3 * 2 * (4 + 1)
    paths, card = capsys.readouterr().out.splitlines(), ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {
        "license": "mit", "language": ["no"], "tags": ["gguf", "tiny"],
        "base_model": "me/m", "base_model_relation": "quantized",
    }  # fmt: skip
    page = MarkdownIt().enable("table").render(card.text)
    assert "<h1>&lt;b&gt;A | *B* GGUF</h1>" in page and str(tmp_path) not in page
    assert {*re.findall(r'(?:href|src)="([^":]*)"', page), "README.md"} == set(os.listdir(out))

    overall, by_text = tables(card)
    assert (
        list(overall) == ["Q4_0", "Q5_0", "Q8_0", "BF16", "Source (BF16)"] and overall["BF16"]["KL divergence"] == "0"
    )
    for mix, path in zip(MIXES, paths, strict=False):
        row, result = overall[mix], qcandle.perplexity(path, reference=source)
        figures = [row[name].split()[0].strip("%") for name in ("Size", "Same top token", "Perplexity")]
        expected = [os.path.getsize(path) / 1000, 100 * result["top_token_agreement"], result["perplexity"]]
        assert list(map(float, figures)) == pytest.approx(expected, abs=0.051)
        code = qcandle.perplexity(path, texts.BUILT_IN[1], reference=source)
        for cell, measured in ((row["KL divergence"], result), (by_text[mix]["code"], code)):
            assert float(cell.split()[0]) == pytest.approx(measured["kl_divergence"], rel=0.01, abs=1e-5)
        assert float(row["Decode, tokens/s"].replace(",", "")) > 0
    assert float(overall["Source (BF16)"]["Perplexity"]) == pytest.approx(result["reference_perplexity"], abs=1e-3)
    labels = ElementTree.parse(out / "quality.svg").findall("*[@class='label']")
    assert [label.text for label in labels] == ["Q4_0", "Q5_0", "Q8_0"]


def test_a_report_replaces_only_its_own_card(source, text, tmp_path):
    (tmp_path / "README.md").write_text("my project")
    for folder in (tmp_path, source):
        with pytest.raises(QcandleError, match="--report did not write it"):
            qcandle.convert(source, folder, "Q8_0", report_text=text, overwrite=True)
    assert (tmp_path / "README.md").read_text() == "my project" and not list(tmp_path.rglob("*.gguf"))
    card = qcandle.convert(source, tmp_path / "out", "Q8_0", report_text=text).with_name("README.md")
    with pytest.raises(QcandleError, match=r"README\.md exists.*--force"):
        qcandle.convert(source, tmp_path / "out", "Q4_0", report_text=text)
    qcandle.convert(source, tmp_path / "out", "Q4_0", report_text=text, overwrite=True, split_size=30_000)
    assert next(iter(tables(ModelCard.load(card))[0])).startswith("Q4_0, in ") and "text.txt" in card.read_text("utf-8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--report-text=absent.txt"], "absent.txt does not exist"),
        (["--report-text=text.txt", "--report-text=m/README.md"], "but a chunk takes 64"),
        (["--report-text=text.txt", "--calibration-text=./text.txt"], "would flatter"),
    ],
)
def test_a_bad_text_is_refused_before_any_work(source, text, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["convert", "m", "-qQ4_0,Q8_0", "-oout", *flags]) == 1
    assert message in capsys.readouterr().err and not os.path.exists("out")


def test_a_model_that_cannot_be_measured_gets_sizes(tmp_path, text, caplog):
    model = files.small_model()
    model.metadata["general.architecture"] = "unheard-of"
    path = files.saved(tmp_path / "m.gguf", model)
    with pytest.raises(QcandleError, match="not supported"):
        qcandle.convert(path, tmp_path / "out", "Q8_0", report_text=text)
    qcandle.convert(path, tmp_path / "out", "Q8_0", report=True)
    assert "sizes only" in caplog.text and sorted(os.listdir(tmp_path / "out")) == ["README.md", "m-Q8_0.gguf"]
    assert list(tables(ModelCard.load(tmp_path / "out" / "README.md"))[0]["Q8_0"]) == [
        "File",
        "Size",
        "Bits per weight",
    ]


def test_the_built_in_texts_fill_four_chunks_each():
    tokenizer = qcandle.load_tokenizer(oracles.SMOL)
    assert [len(list(texts.read(path, tokenizer, 512))) for path in texts.BUILT_IN] == [4, 4, 4]


@pytest.mark.parametrize(
    "points",
    [[(90e6, 0.05)], [(3e9, 0.9), (4e9, 0.03), (9e9, 2e-5)], [(5e8, 0.1)] * 4 + [(6e8, 0.2), (7e8, 0.01)]],
    ids=["one", "wide", "crowded"],
)
def test_points_lie_where_the_axes_say_and_labels_do_not_collide(points):
    svg = ElementTree.fromstring(chart.svg("<A> & \0", [chart.Point("Q4_K_M", *point, 0) for point in points]))

    def places(query, *names):
        return np.array([[float(each.get(name) or each.text) for name in names] for each in svg.findall(query)])

    across = places("*[@class='size']", "x", "value")
    down, dots = places("*[@text-anchor='end']", "y", "value"), places("{*}circle", "cx", "cy")
    sizes = np.interp(dots[:, 0], *across.T) * (1e9 if "File size, GB" in svg.itertext() else 1e6)
    divergences = np.exp(np.interp(dots[:, 1], down[::-1, 0] - 4, np.log(down[::-1, 1])))
    np.testing.assert_allclose(np.c_[sizes, divergences], points, rtol=0.01)
    labels = places("*[@class='label']", "x", "y")
    apart = (np.abs(labels[:, None] - labels) >= [45, 12]).any(2)
    assert apart.sum() == len(points) * (len(points) - 1)
