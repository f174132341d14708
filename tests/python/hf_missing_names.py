"""Prints, as JSON, which features fail when each of the given private names is missing.

For each name, a forked process deletes it, imports Opwright, puts it back for the library's own
use, and tries every feature. A feature must give the right result or raise `MissingNameError`.
"""

import functools
import gc
import inspect
import json
import multiprocessing
import pkgutil
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.distributed.fsdp
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from hf_models import logits, relative_error, tiny, tokens

RELEASED = Path(__file__).with_name("released")
FEATURES = {}


def feature(function):
    FEATURES[function.__name__] = function


class LeftAloneError(Exception):
    """The summary gives a missing name as its reason."""


def accelerate(model, *args, **options):
    import opwright.hf

    for reason in opwright.hf.accelerate(model, *args, **options).left.values():
        if "has disabled" in reason:
            raise LeftAloneError(reason)


@feature
def call(opw):
    x, slope = torch.randn(3, 4), torch.tensor([0.5])
    assert opw.prelu(x, slope).equal(torch.prelu(x, slope))


@feature
def autograd(opw):
    x, slope = torch.randn(3, 4, requires_grad=True), torch.tensor([0.5])
    opw.prelu(x, slope).sum().backward()
    assert x.grad.equal(torch.where(x > 0, 1, slope))
    with pytest.raises(RuntimeError):
        torch.func.grad(lambda x: opw.prelu(x, slope).sum())(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        opw.prelu(forward_ad.make_dual(x.detach(), x.detach()), slope)


@feature
def autocast(opw):
    with torch.autocast("cpu"):
        y = opw.grouped_matmul(torch.ones(2, 4), torch.ones(1, 3, 4), torch.tensor([0, 2]))
    assert y.dtype == torch.bfloat16


@feature
def cache(opw):
    def update(x):
        return x * x * opw.causal_conv1d_update(x.detach(), torch.zeros(1, 3, 4), torch.ones(3, 4))

    y = checkpoint(update, torch.ones(1, 3, requires_grad=True), use_reentrant=False)
    with pytest.raises(RuntimeError, match="cannot be recomputed"):
        y.sum().backward()


@feature
def moe(opw):
    layer, x = opw.nn.MoE(8, 8, 4, 2), torch.randn(5, 8, requires_grad=True)
    checkpoint(layer, x, use_reentrant=True).sum().backward()
    with pytest.raises(RuntimeError, match="has no gradient"):
        layer.balance_loss.backward()


@feature
def sharded(opw):
    assert not opw._torch.private.is_managed_by_fsdp(torch.nn.Module())
    assert opw._torch.private.active_ddp() is None


@feature
def int8(opw):
    layer = opw.nn.QuantLinear.from_float(torch.nn.Linear(8, 8, bias=False)).half()
    assert layer.weight_scale.dtype == torch.float32
    layer.state_dict()["weight"][:].zero_()
    assert not layer(torch.randn(2, 8)).any()


def _accelerated(kind):
    model = tiny(kind)
    accelerate(model)
    assert relative_error(logits(model), expected(kind)) < 1e-4


@feature
def mixers(opw):
    _accelerated("mamba2")


@feature
def experts(opw):
    _accelerated("mixtral")


def _quantized(skip="lm_head", **options):
    model = tiny("llama")
    accelerate(model, "w8a8", skip=skip, **options)
    assert 0 < relative_error(logits(model), expected("llama")) < 0.05
    return model


@feature
def quantize(opw):
    _quantized()


@feature
def head(opw):
    model = _quantized(skip=None)
    with pytest.raises(ValueError, match="cannot be resized"):
        model.resize_token_embeddings(100)


@feature
def calibration(opw):
    _quantized(calibration=tokens())


@feature
def save(opw):
    with tempfile.TemporaryDirectory() as folder:
        _quantized().save_pretrained(folder)
        assert "int-quantized" in Path(folder, "config.json").read_text()


@feature
def load(opw):
    assert logits(opw.hf.load(RELEASED / "gpt2-w8a8"), tokens(1, 4) % 8).isfinite().all()


@feature
def command(opw):
    from opwright.hf.checkpoint._export import export

    with tempfile.TemporaryDirectory() as folder:
        tiny("llama").save_pretrained(f"{folder}/float")  # which must work in any case
        options = {"skip": None, "quantize_head": False, "calibration": None, "force": False}
        source, target = f"{folder}/float", Path(folder, "int8")
        assert list(export(source, target, smoothing=0.5, evaluates=False, **options))


@functools.cache
def expected(kind):
    return logits(tiny(kind))


@contextmanager
def without(name):
    """`name` is "module:attribute", or "module:function's name" for one that its code mentions."""
    path, _, mentioned = name.partition("'s ")
    module, _, attributes = path.partition(":")
    owner, _, last = attributes.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}")
    with pytest.MonkeyPatch.context() as patch:
        if mentioned:
            function = inspect.unwrap(getattr(owner, last))
            renamed = {
                table: tuple(
                    "renamed" if n == mentioned else n for n in getattr(function.__code__, table)
                )
                for table in ("co_names", "co_varnames")
            }
            patch.setattr(function, "__code__", function.__code__.replace(**renamed))
        elif owner is torch.nn.Module and not hasattr(owner, last):  # an attribute of instances
            init = owner.__init__

            def init_without(module):
                init(module)
                del vars(module)[last]

            patch.setattr(owner, "__init__", init_without)
        elif isinstance(owner, type):
            patch.delattr(next(base for base in owner.__mro__ if last in vars(base)), last)
        else:
            patch.delattr(owner, last)
        yield


def outcome_without(name):
    with warnings.catch_warnings(record=True) as caught, without(name):
        warnings.simplefilter("always")
        import opwright.hf
    warned = "; ".join(str(w.message) for w in caught if "has disabled" in str(w.message))
    reasons = {"warning": warned} if warned else {}
    for title, attempt in FEATURES.items():
        try:
            attempt(opwright)
        except (opwright._features.MissingNameError, LeftAloneError) as reason:
            reasons[title] = str(reason)
        except BaseException as error:
            reasons[f"{title} is broken"] = repr(error)
    return reasons


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for kind in ("llama", "mamba2", "mixtral"):
        expected(kind)
    tiny("gpt2")
    gc.freeze()  # or each child's collector would walk, and so copy, the whole heap
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        outcomes = pool.map(outcome_without, sys.argv[1:], chunksize=1)
    print(json.dumps(dict(zip(sys.argv[1:], outcomes, strict=True))))
