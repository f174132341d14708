"""Cache layers that grow in place behave as transformers' own."""

import copy
import io
import pickle
import random
import weakref

import pytest
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from opwright._torch import private
from opwright.hf import _cache
from opwright.hf._cache import GrowingLayer, grow_in_place
from support import assert_identical

WINDOWS = pytest.mark.parametrize("window", [None, 6])


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(_cache, "_MIN_CAPACITY", 16)


def plain(window=None):
    return DynamicSlidingWindowLayer(window) if window else DynamicLayer()


def upgraded(layer):
    cache = DynamicCache()
    cache.layers.append(layer)
    grow_in_place(cache)
    assert isinstance(layer, GrowingLayer)
    return layer


def states(count, rows=2):
    return torch.randn(rows, 3, count, 4), torch.randn(rows, 3, count, 5)


def filled(window=None, count=4):
    layer = upgraded(plain(window))
    layer.update(*states(count))
    return layer


def address(layer):
    return layer.keys.untyped_storage().data_ptr()


def random_action(draw, layer):
    """A function of a layer, which returns the tensors that a user might keep."""
    rows = len(layer.keys) if layer.is_initialized and layer.keys.ndim == 4 else 2
    new, order = states(draw.choice([1, 1, 1, 3, 20]), rows), torch.randint(rows, (2,))
    count = draw.randrange(4)

    def update_in(mode):
        def update(layer):
            with mode():
                return [t.clone() if t.is_inference() else t for t in layer.update(*new)]

        return update

    def edit(layer):
        with torch.inference_mode():
            layer.values[:, :, -1:] += 1

    def assign(layer):
        layer.keys = layer.keys * 2

    def drop_oldest(layer):
        if not layer.is_sliding:
            layer.keys, layer.values = layer.keys[:, :, 1:], layer.values[:, :, 1:]

    def reset(layer):
        with torch.inference_mode():
            layer.reset()

    actions = [update_in(torch.no_grad), update_in(torch.enable_grad)] * 3
    if layer.get_seq_length() > 3:
        actions += [
            lambda layer: layer.crop(-count),
            lambda layer: layer.crop(-count),
            lambda layer: layer.reorder_cache(order),
            lambda layer: layer.batch_select_indices(order),
            lambda layer: layer.batch_repeat_interleave(2 if rows < 4 else 1),
            lambda layer: (layer.keys, layer.values),
            lambda layer: [copy.copy(layer).keys],
            lambda layer: [copy.deepcopy(layer).values],
            edit,
            assign,
            drop_oldest,
            *[reset] * (count == 0),
        ]
    return draw.choice(actions)


def outcome(action, layer):
    try:
        return list(action(layer) or ())
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize(("window", "records"), [(None, False), (6, False), (6, True)])
def test_any_sequence_of_calls_gives_the_originals_results(window, records):
    draw = random.Random(0)
    torch.manual_seed(0)
    for _ in range(12):
        ours, theirs, kept = upgraded(plain(window)), plain(window), []
        if records:
            ours.activate_past_recording()
            theirs.activate_past_recording()
        for _ in range(40):
            action = random_action(draw, theirs)
            got, want = outcome(action, ours), outcome(action, theirs)
            if isinstance(want, str):
                assert got == want
                continue
            if records:  # transformers 5.17 returns more keys than its mask covers
                want = [w[:, :, w.shape[2] - g.shape[2] :] for g, w in zip(got, want, strict=True)]
            kept += zip(got, want, strict=True)
            assert all(torch.equal(*pair) for pair in kept)
            assert ours.get_seq_length() == theirs.get_seq_length()
            assert ours.get_mask_sizes(2) == theirs.get_mask_sizes(2)
            if theirs.is_initialized:
                assert torch.equal(ours.keys, theirs.keys)
                assert torch.equal(ours.values, theirs.values)
            del got
            if draw.random() < 0.7:
                kept.clear()


def test_a_recording_layer_returns_what_its_mask_covers():
    layer = filled(6, 9)
    layer.activate_past_recording()
    for _ in range(3):
        length, _ = layer.get_mask_sizes(2)
        assert layer.update(*states(2))[0].shape[2] == length


@WINDOWS
def test_appending_and_cropping_stay_in_place(window):
    layer = filled(window, 3)
    before = address(layer)
    layer.update(*states(2))
    layer.crop(-2)
    layer.update(*states(1))
    assert address(layer) == before


@pytest.mark.parametrize("can_tell", [True, False])
def test_kept_tensors_survive_crop_and_append(can_tell, monkeypatch):
    monkeypatch.setattr(private._SHARING, "reason", None if can_tell else "missing")
    layer = filled()
    kept = layer.values[0, :, -1].numpy()
    want = kept.copy()
    layer.crop(-2)
    layer.update(*states(2))
    assert (kept == want).all()


@WINDOWS
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_continue_on_their_own(duplicate, window):
    layer = filled(window)
    other, past = upgraded(duplicate(layer)), layer.keys.clone()
    first, second = states(1), states(1)
    layer.update(*first)
    other.update(*second)
    assert_identical(layer.keys, torch.cat([past, first[0]], 2))
    assert_identical(other.keys, torch.cat([past, second[0]], 2))


@WINDOWS
def test_a_pickle_has_no_spare_room_and_needs_no_opwright(window):
    layer, file = filled(window), io.BytesIO()
    assert b"opwright" not in pickle.dumps(layer)
    torch.save(layer, file)
    with torch.serialization.safe_globals([type(plain(window))]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert type(loaded) is type(plain(window))
    assert loaded.keys.untyped_storage().nbytes() == layer.keys.nbytes
    assert_identical(loaded.values, layer.values)
    assert loaded.get_seq_length() == 4


def test_a_sliding_layer_stays_small():
    layer = filled(6, 500)
    for _ in range(100):
        layer.update(*states(1))
        assert layer.buffers[0].shape[2] == 16


def test_a_large_batch_of_short_rows_gets_little_spare_room():
    layer = upgraded(plain())
    keys, _ = layer.update(*states(3, rows=512))
    assert keys.untyped_storage().nbytes() <= 2 * keys.nbytes


def test_assigning_frees_the_buffers():
    layer = filled()
    buffer = weakref.ref(layer.buffers[0].untyped_storage())
    layer.keys, layer.values = states(1)
    assert buffer() is None


def test_a_layer_from_inference_mode_continues_outside_it():
    with torch.inference_mode():
        layer = filled()
    before, new = address(layer), states(1)
    layer.update(*new)
    assert address(layer) == before
    assert_identical(layer.keys[:, :, 4:], new[0])


def test_gradients_reach_new_and_cached_states():
    layer, new = filled(), [tensor.requires_grad_() for tensor in states(1)]
    cached = layer.keys.requires_grad_()
    layer.update(*new)
    keys, values = layer.update(*states(1))
    (2 * keys.sum() + 3 * values.sum()).backward()
    assert (cached.grad == 2).all()
    assert (new[1].grad == 3).all()


def test_keys_that_autograd_saved_survive_an_append():
    layer, query = filled(), torch.ones(4, requires_grad=True)
    loss, want = (layer.keys * query).sum(), layer.keys.sum((0, 1, 2))
    layer.crop(-1)
    layer.update(*states(1))
    loss.backward()
    torch.testing.assert_close(query.grad, want)


def test_other_states_are_promoted_or_refused_as_by_the_original():
    layer = filled()
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        layer.update(*states(1, rows=1))
    assert layer.update(*(t.double() for t in states(1)))[0].dtype == torch.float64


def test_a_filled_cache_keeps_its_layers_and_their_tensors():
    data = [states(3), states(3)]
    cache = DynamicCache(data)
    layers, keys = list(cache.layers), cache.layers[0].keys
    grow_in_place(cache)
    assert cache.layers == layers
    assert cache.layers[0].keys is keys
    cache.update(*states(1), 1)
    assert [keys.shape[2] for keys, *_ in cache] == [3, 4]
    assert_identical(cache.layers[1].values[:, :, :3], data[1][1])


def test_subclasses_are_left_alone():
    class Cache(DynamicCache): ...

    class Layer(DynamicLayer): ...

    first, second = Cache([states(1)]), DynamicCache()
    second.layers.append(Layer())
    for cache in (first, second):
        grow_in_place(cache)
        assert not isinstance(cache.layers[0], GrowingLayer)


def test_compiled_code_updates_a_layer():
    layer, new = filled(), states(1)
    want = torch.cat([layer.keys, new[0]], 2)
    torch.compile(lambda: layer.update(*new), backend="eager", fullgraph=True)()
    assert_identical(layer.update(*states(1))[0][:, :, :5], want)
