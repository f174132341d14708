"""Which choices of an indexer `opwright verify` accepts, and what `opwright case` draws for it."""

import numpy as np
import pytest

from dumps import Sample, cli, device_dump

NEAR = float(np.nextafter(np.float32(3), 0))


@pytest.fixture
def choosing(tmp_path):
    """Each entry scores its key. The second of two packed sequences sees 8 of its 9."""
    edges = "cu_seqlens_q={0,1,2}", "cu_seqlens_k={0,2,11}", "seqused_k={2,8}"
    sizes = ["B=1", "S=2", "n=11", "H=1", "D=1", "topk=4"]
    dump = device_dump(tmp_path, "lightning_indexer", *sizes, *edges)
    keys = np.float32([1, 2]), np.float32([3, 5, 3, np.nan, 3, NEAR, 2.999, 1, 9])
    dump["in.q"][...] = dump["in.w"][...] = 1
    dump["in.k"].flat = np.concatenate(keys)

    def dump_of(second, first=(1, 0, -1, -1), values=None):
        dump["out.sparse_indices"].flat = *first, *second
        scores = [
            np.append(k, -np.inf)[list(i)] for k, i in zip(keys, (first, second), strict=True)
        ]
        dump["out.sparse_values"].flat = *scores[0], *(values or scores[1])
        return dump

    return dump_of


def test_ties_and_near_ties_may_fall_either_way_in_any_order(choosing):
    assert choosing([3, 1, 0, 2]).passes()
    assert choosing([0, 1, 2, 3], first=[0, 1, -1, -1]).passes()
    assert choosing([4, 2, 3, 1]).passes()
    assert choosing([3, 1, 5, 4]).passes()


@pytest.mark.parametrize(
    "choice",
    [
        pytest.param({"second": [3, 1, 0, 0]}, id="repeated"),
        pytest.param({"second": [3, 8, 1, 0]}, id="not visible"),
        pytest.param({"second": [3, 1, 0, -1]}, id="too few"),
        pytest.param({"second": [3, 1, 0, 6]}, id="a little worse"),
        pytest.param({"second": [3, 0, 2, 4]}, id="a tie for the best number"),
        pytest.param({"second": [1, 0, 2, 4]}, id="a tie for NaN"),
        pytest.param({"second": [3, 1, 0, 2], "first": [1, 0, 0, -1]}, id="too many"),
        pytest.param({"second": [3, 1, 0, 2], "first": [1, -1, 0, -1]}, id="a gap"),
        pytest.param({"second": [3, 0, 1, 2], "values": [np.nan, 5, 3, 3]}, id="other values"),
    ],
)
def test_a_wrong_choice_fails(choosing, choice):
    wrong = "out.sparse_values" if "values" in choice else "out.sparse_indices"
    assert wrong in choosing(**choice).failures()


def test_the_kernels_pass_where_rounding_decides(tmp_path):
    dump = device_dump(tmp_path, "lightning_indexer", "D=64")
    random = np.random.default_rng(0)
    keys = dump["in.k"]
    keys[...] = random.normal(size=64) * (1 + 1e-7 * random.normal(size=keys.shape))
    cli("run", dump.save("close.safetensors"), "-o", dump.path)
    assert "chose otherwise" in cli("verify", dump.path).out


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("lightning_indexer_loss_grad", "sparse_indices"),
        ("sparse_lightning_indexer_kl_loss_grad", "sparse_indices"),
        ("lightning_indexer_target", "cmp_sparse_indices"),
        ("sparse_flash_mla seqused_cmp_kv={7,3}", "cmp_sparse_indices"),
        (
            "sparse_flash_mla ori_sparse_indices=[B,Sq,1,30] leftpad_ori_kv={4,0}",
            "ori_sparse_indices",
        ),
    ],
)
def test_a_case_has_indices_that_an_indexer_could_give(tmp_path, op, name):
    cli("case", *op.split(), "-o", tmp_path / "case.safetensors")
    rows = Sample(tmp_path / "case.safetensors")[f"in.{name}"][0, :, 0]
    counts = (rows >= 0).sum(1)
    assert counts.min() < counts.max() == rows.shape[1]
    for row, count in zip(rows, counts, strict=True):
        assert len(set(row[:count]) - {-1}) == count
