"""What `make compare` does with its figures. Nothing is timed here."""

import json
import os
import re
import shutil

import pytest
import transformers

from bench import generating, publish, summary
from bench.cache import kept
from bench.record import Record
from bench.table import Table
from bench.timing import take_turns
from opwright import nn
from support import ROOT

PAGE = """<!-- machine -->
Measured on an old CPU.
<!-- end -->
<!-- table one -->
stale

<!-- end -->
prose
<!-- table two -->
kept

<!-- end -->
<!-- table three -->
<!-- end -->
"""


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "FOLDER", tmp_path)
    (path := tmp_path / "page.md").write_text(PAGE)
    return path


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A copy of the pages that a run writes."""
    shutil.copytree(ROOT / publish.FOLDER, tmp_path / publish.FOLDER)
    for name in summary.README, summary.SUMMARY:
        shutil.copy(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


def test_a_table_replaces_its_own_place_and_reads_back(page):
    table = Table("one", "Speeds", "pass", "ms", "ratio")
    table.add("forward", 123.4, 2.0)
    table.add("backward", "", 8.0)
    table.summarise("ratio")
    publish.write(table, "an old CPU")
    text = page.read_text()
    assert text == publish.with_table(text, table, "an old CPU")
    assert "stale" not in text
    assert text.endswith(PAGE[PAGE.index("prose") :])
    assert "ratio: geometric mean 4.00, lowest 2.00" in text
    assert publish.rows("one") == [
        {"pass": "forward", "ms": "123", "ratio": "2.00"},
        {"pass": "backward", "ms": "", "ratio": "8.00"},
    ]
    with pytest.raises(LookupError, match="no place for the table `four`"):
        publish.write(Table("four", "", "ms"), "")


def test_each_table_keeps_its_machine_and_a_whole_run_names_it_once(page):
    machines = {"one": "an old CPU", "two": "an old CPU"}
    for key in "three", "one", "two":
        publish.write(Table(key, "Speeds", "ms"), "a new CPU")
        machines[key] = "a new CPU"
        assert {key: publish.machine(key) for key in machines} == machines
    assert page.read_text().count("CPU") == 1


def test_the_page_is_replaced_whole_or_not_at_all(page, monkeypatch):
    def full_disk(_):
        raise OSError("no space")

    publish.write(Table("one", "First", "ms"), "a CPU")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ValueError, match="no space"):
        publish.write(Table("one", "Second", "ms"), "a CPU")
    assert "First" in page.read_text()
    assert os.listdir(page.parent) == [page.name]


def test_every_table_has_one_place_in_the_docs():
    paths = *ROOT.glob("bench/*.py"), *ROOT.glob("bench/models/*.py")
    source = "".join(path.read_text() for path in paths)
    keys = set(re.findall(r'Table\(\s*"([\w-]+)"', source))
    pages = [path.read_text() for path in (ROOT / publish.FOLDER).glob("*.md")]
    places = re.findall(r"<!-- table (\S+) -->", "".join(pages))
    assert len(keys) > 20
    assert keys <= set(places)
    assert len(places) == len(set(places))
    assert all("<!-- machine -->" in text for text in pages)


def test_the_summary_follows_the_tables(checkout):
    for path, text in summary.pages().items():
        assert path.read_text() == text, "run `python -m bench.summary`"
    table = Table("models-speed", "Speeds", "scheme", "work", "beside", "ratio")
    for work in "decoding", "prompt of 512":
        table.add("w4a8", work, "Q4_K_M", 3.0)
        table.add("w8a8", work, "Q8_0, flash", 0.5)
        table.add("w8a8", work, "Q8_0", 7.0)
        table.add("w8a8", work, "another peer", 9.0)
    table.add("w8a8", "8 sequences", "Q8_0", 0.25)
    table.add("w8a8", "8 sequences", "one sequence", 4.0)
    publish.write(table, "a new CPU")
    pages = summary.pages()
    for text in pages.values():
        assert "| Q8_0 | 0.5x to 7.0x | 0.5x to 7.0x |" in text
        assert "Q4_K_M | 3.0x | 3.0x |" in text
    assert "| llama.cpp | 0.25 | 0.25 | 0.25 |" in pages[summary.SUMMARY]
    assert "a new CPU" in pages[summary.SUMMARY]


def test_a_run_resumes_only_on_its_machine_and_commit(tmp_path):
    path = tmp_path / "build/compare.json"
    with pytest.raises(ValueError, match="no run to resume"):
        Record(path, "a CPU", "abc").resume()
    first = Record(path, "a CPU", "abc")
    first.add(Table("one", "Speeds", "ms"))
    first.finish("w8a8")
    first.add(Table("two", "Of a comparison that was interrupted", "ms"))
    second = Record(path, "a CPU", "abc")
    second.resume()
    assert second.published == ["w8a8"]
    second.add(Table("three", "Speeds", "ms"))
    assert list(json.loads(path.read_text())["tables"]) == ["one", "two", "three"]
    with pytest.raises(ValueError, match="the machine was a CPU, and is another"):
        Record(path, "another", "abc").resume()
    with pytest.raises(ValueError, match=r"the commit was abc, .* finished: w8a8"):
        Record(path, "a CPU", "def").resume()


def test_the_chart_shows_the_figures_of_the_page(checkout, tmp_path):
    pytest.importorskip("matplotlib")
    from bench import chart

    speeds = Table("models-forms", "Speeds", "model", "form", "decoding", "prompt of 512")
    sizes = Table("models-accuracy", "Sizes", "model", "form", "MB", "KL")
    for i, form in enumerate(["w8a8", "Q8_0", "w4a8", "Q4_0", "Q4_K_M"]):
        speeds.add("tiny-instruct", form, 10.5 + i, 700 + i)
        sizes.add("tiny-instruct", form, 1000 + i, f"0.01{i}0")
    sizes.add("tiny-instruct", "llama.cpp's bf16", 3000, "0.0007")
    publish.write(sizes, "a CPU")
    publish.write(speeds, "a CPU")
    with pytest.raises(LookupError, match="no speed of transformers on tiny"):
        chart.draw(tmp_path / "chart.svg")
    speeds.add("tiny-instruct", "transformers", 2.25, 300)
    publish.write(speeds, "a CPU (shared)")
    chart.draw(tmp_path / "chart.svg")
    shown = " ".join(re.findall(r">([^<]+)</text>", (tmp_path / "chart.svg").read_text()))
    assert "Opwright w4a8 llama.cpp Q4_K_M llama.cpp Q4_0 Opwright w8a8 llama.cpp Q8_0" in shown
    assert "12.5 14.5 13.5 10.5 11.5 2.25 702 704 703 700 701 300" in shown
    assert "1002 1004 1003 1000 1001 3000 0.012 0.014 0.013 0.01 0.011 0 " in shown
    assert "a CPU (shared)." in shown

    for i, form in enumerate(["ORT, int8", "ORT, int4", "ORT, k_quant"]):
        speeds.add("tiny-instruct", form, 20.5 + i, 800 + i)
        sizes.add("tiny-instruct", form, 2000 + i, f"0.02{i}0")
    publish.write(sizes, "a CPU")
    publish.write(speeds, "a CPU")
    chart.draw(tmp_path / "chart.svg")
    shown = " ".join(re.findall(r">([^<]+)</text>", (tmp_path / "chart.svg").read_text()))
    assert "ORT GenAI k_quant ORT GenAI int4 Opwright w8a8 llama.cpp Q8_0 ORT GenAI int8" in shown
    assert "12.5 14.5 13.5 22.5 21.5 10.5 11.5 20.5 2.25 702 704 703 802 801 700 701 800" in shown


def test_those_that_leave_have_one_turn_and_the_others_alternate():
    turns = []
    timers = {name: lambda name=name: turns.append(name) or ord(name) for name in "abc"}
    race = take_turns(timers, 3, leaving=lambda first: [first.fastest("bc")])
    assert "".join(turns) == "abccaac"
    assert race.rounds == {"a": [ord("a")] * 3, "c": [ord("c")] * 3}


def test_what_is_kept_appears_whole_and_is_made_once(tmp_path):
    def interrupted(new):
        new.write_text("half")
        raise KeyboardInterrupt

    def make(new):
        assert not os.listdir(new.parent)
        new.write_text("whole")

    path = tmp_path / "cache" / "weights"
    with pytest.raises(KeyboardInterrupt):
        kept(path, interrupted)
    assert not path.exists()
    (of_killed_run := path.with_name(".weights.part")).mkdir()
    (of_killed_run / "weights").write_text("half")
    assert kept(path, make).read_text() == "whole"
    assert kept(path, interrupted).read_text() == "whole"


def test_a_token_reads_its_experts_and_the_head_but_no_embeddings():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 100, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 8, "num_experts_per_tok": 2, "tie_word_embeddings": True}
    config = transformers.GraniteMoeConfig(**sizes)
    model = transformers.GraniteMoeForCausalLM(config).bfloat16()
    attention, router, expert, norms, head = 2 * 16 * (16 + 8), 8 * 16, 3 * 8 * 16, 3 * 16, 100 * 16
    cache, rotary = 10 * 2 * 8, sum(buffer.nbytes for buffer in model.buffers())
    rest = attention + router + norms + head
    assert generating.token_bytes(model, 10) == 2 * (rest + 2 * expert + cache) + rotary
    assert generating.weight_bytes(model) == 2 * (rest + 8 * expert) + rotary

    before = generating.token_bytes(model, 10)
    groups = nn.Groups.quantize(model.lm_head.weight.detach(), bits=8, group_size=16)
    model.model.embed_tokens = nn.GroupEmbedding.from_groups(groups, model.dtype)
    model.lm_head = nn.GroupLinear.sharing(model.model.embed_tokens)
    assert generating.token_bytes(model, 10) == before - 2 * head + groups.pack().nbytes
