"""What `make compare` does with its figures. Nothing is timed here."""

import os
import re

import pytest
import transformers

from bench import generating, publish
from bench.cache import kept
from bench.table import Table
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
    assert publish.ratios(page, "one", "ratio", "") == [2, 8]
    assert publish.ratios(page, "one", "ratio", "back") == [8]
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
    source = "".join(path.read_text() for path in ROOT.glob("bench/*.py"))
    keys = set(re.findall(r'Table\(\s*"([\w-]+)"', source)) | {bar[1] for bar in publish.BARS}
    places = re.findall(r"<!-- table (\S+) -->", (ROOT / publish.PAGE).read_text())
    assert len(keys) > 20
    assert keys <= set(places)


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
