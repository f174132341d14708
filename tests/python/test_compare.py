"""What `make compare` does with its figures. Nothing is timed here."""

import os
import re

import pytest
import transformers

from bench import generating, publish
from bench.cache import kept
from bench.table import Table
from bench.timing import take_turns
from opwright import nn
from support import ROOT

PAGE = "a\n<!-- table one -->\nold\n<!-- end -->\nb\n<!-- table two -->\nkept\n<!-- end -->\n"


def test_a_table_replaces_its_own_place_and_reads_back():
    table = Table("one", "Speeds", "pass", "ms", "ratio")
    table.add("forward", 123.4, 2.0)
    table.add("backward", "", 8.0)
    table.summarise("ratio")
    page = publish.with_table(PAGE, table, "a CPU")
    assert page == publish.with_table(page, table, "a CPU")
    assert "old" not in page
    assert page.endswith(PAGE[PAGE.index("<!-- end -->") :])
    assert "Speeds (a CPU):" in page
    assert "ratio: geometric mean 4.00, lowest 2.00" in page
    assert publish.rows(page, "one") == [
        {"pass": "forward", "ms": "123", "ratio": "2.00"},
        {"pass": "backward", "ms": "", "ratio": "8.00"},
    ]
    assert publish.machine(page, "one") == "a CPU"
    with pytest.raises(LookupError, match="no place for the table `three`"):
        publish.with_table(PAGE, Table("three", "", "ms"), "")


def test_the_page_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space")

    monkeypatch.setattr(publish, "PAGE", page := tmp_path / "page.md")
    page.write_text(PAGE)
    publish.write(Table("one", "First", "ms"), "a CPU")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ValueError, match="no space"):
        publish.write(Table("one", "Second", "ms"), "a CPU")
    assert "First" in page.read_text()
    assert os.listdir(tmp_path) == [page.name]


def test_every_table_has_a_place_in_the_docs():
    paths = *ROOT.glob("bench/*.py"), *ROOT.glob("bench/models/*.py")
    source = "".join(path.read_text() for path in paths)
    keys = set(re.findall(r'Table\(\s*"([\w-]+)"', source))
    places = re.findall(r"<!-- table (\S+) -->", (ROOT / publish.PAGE).read_text())
    assert len(keys) > 20
    assert keys <= set(places)


def test_the_chart_shows_the_figures_of_the_page(tmp_path):
    pytest.importorskip("matplotlib")
    from bench import chart

    speeds = Table("models-forms", "Speeds", "model", "form", "decoding", "prompt of 512")
    sizes = Table("models-accuracy", "Sizes", "model", "form", "MB", "KL")
    for i, form in enumerate(["w8a8", "Q8_0", "w4a8", "Q4_0", "Q4_K_M"]):
        speeds.add("tiny-instruct", form, 10.5 + i, 700 + i)
        sizes.add("tiny-instruct", form, 1000 + i, f"0.01{i}0")
    sizes.add("tiny-instruct", "llama.cpp's bf16", 3000, "0.0007")
    page = publish.with_table((ROOT / publish.PAGE).read_text(), sizes, "a CPU")
    with pytest.raises(LookupError, match="no speed of transformers on tiny"):
        chart.draw(publish.with_table(page, speeds, "a CPU"), tmp_path / "chart.svg")
    speeds.add("tiny-instruct", "transformers", 2.25, 300)
    chart.draw(publish.with_table(page, speeds, "a CPU (shared)"), tmp_path / "chart.svg")
    shown = " ".join(re.findall(r">([^<]+)</text>", (tmp_path / "chart.svg").read_text()))
    assert "Opwright w4a8 llama.cpp Q4_K_M llama.cpp Q4_0 Opwright w8a8 llama.cpp Q8_0" in shown
    assert "12.5 14.5 13.5 10.5 11.5 2.25 702 704 703 700 701 300" in shown
    assert "1002 1004 1003 1000 1001 3000 0.012 0.014 0.013 0.01 0.011 0 " in shown
    assert "a CPU (shared)." in shown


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
