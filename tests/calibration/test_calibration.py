"""Making, saving and loading a calibration, and all that refuses one."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import kvcache as kv
from kvcache.engine import tiny_model
from kvcache.storage import record
from tests.calibration.heads import LAYER, calibrated, feed, make, qkv
from tests.support import STATE, normal, tokens

SAMPLE = qkv(LAYER, range(64))


def test_a_loaded_one_stores_the_same_rows(tmp_path):
    calibrated(LAYER).save(path := tmp_path / "c")
    loaded = kv.Calibration.load(path)
    assert loaded == calibrated(LAYER) != calibrated(LAYER, seed=5)
    outputs = [feed(c, {c.begin(): [0] * 9}) for c in (make(), make(calibration=loaded))]
    assert (outputs[0] == outputs[1]).all()
    assert "0.key_mean" in safetensors.numpy.load_file(path)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-1], lambda b: b"", lambda b: b[:-9] + b"123456789", lambda b: b"\x80\x04N."],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    calibrated(LAYER).save(path := tmp_path / "c")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(kv.CorruptDataError, match=r"/c is (damaged|cut short)"):
        kv.Calibration.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda r: r.tensors.pop("0.key_scale"),
        lambda r: r.tensors.update({"0.key_scale": np.zeros((2, 64), np.float32)}),
        lambda r: r.tensors.update({"0.key_mean": np.full((2, 64), np.nan, np.float32)}),
        lambda r: r.tensors.update({"0.first_key": np.ones((2, 32), np.float32)}),
        lambda r: r.tensors.update({"0.pair_order": np.full((2, 32), 99)}),
        lambda r: r.fields.update(layers=[3]),
        lambda r: r.fields["layers"][0].update(frequencies="fast"),
        lambda r: r.fields.update(weights=1),
    ],
)
def test_a_file_with_a_right_checksum_and_wrong_contents_is_refused(tmp_path, change):
    calibrated(LAYER).save(path := tmp_path / "c")
    change(saved := record.unpack(path.read_bytes(), "calibration"))
    path.write_bytes(record.pack(saved))
    with pytest.raises(kv.CorruptDataError, match="is malformed"):
        kv.Calibration.load(path)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([LAYER, LAYER], "1 layers, and this one has 2"),
        ([replace(LAYER, kv_heads=4)], "kv_heads=2"),
        ([replace(LAYER, v_head_dim=32)], "v_head_dim=64"),
        ([replace(LAYER, window=8)], "window=None"),
        ([replace(LAYER, rope=kv.Rope(interleaved=True))], "interleaved=False"),
        ([replace(LAYER, rope=kv.Rope(2e4))], "another RoPE"),
        ([replace(LAYER, rope=kv.Rope(dims=32))], "another RoPE"),
        ([replace(LAYER, rope=None)], "another RoPE"),
        ([replace(LAYER, latent=True)], "latent"),
        ([STATE], "nothing to calibrate"),
    ],
)
def test_other_layers_refuse_it(layers, message):
    with pytest.raises(kv.KVCacheError, match=message):
        kv.Cache(layers, 64, k="tq4", calibration=calibrated(LAYER))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensors": "external"}, "only the cache's own attention"),
        ({"calibration": "file.safetensors"}, r"Calibration\.load"),
        ({"calibration": calibrated(LAYER, model_id="a"), "model_id": "b"}, "for model_id 'a'"),
    ],
)
def test_settings_that_cannot_use_it_refuse_it(settings, message):
    with pytest.raises(kv.KVCacheError, match=message):
        make(**settings)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "at least 16 tokens, and has 0"),
        ([(0, *(x[:1] for x in SAMPLE))] * 20, "samples of more than one token"),
        (None, r"list of \(layer, q, k, v\)"),
        ([(2, *SAMPLE)], "at most 1"),
        ([(1, *SAMPLE)], "takes no samples"),
        ([(0, SAMPLE[0][:, :3], *SAMPLE[1:])], "a multiple of 2 heads"),
        ([(0, SAMPLE[0], SAMPLE[1][1:], SAMPLE[2])], "needs q"),
        ([(0, SAMPLE[0] * np.nan, *SAMPLE[1:])], "q of layer 0 has NaN"),
        ([(0, *(x * 1e25 for x in SAMPLE))], "overflows"),
    ],
)
def test_bad_samples_are_named(samples, message):
    with pytest.raises(kv.InvalidInputError, match=message):
        kv.Calibration.from_samples([LAYER, STATE], samples)


@pytest.mark.parametrize(
    ("said", "real"),
    [
        ({}, {"interleaved": True}),
        ({}, {"dims": 0}),
        ({"dims": 0}, {}),
        ({}, {"dims": 32}),
        ({}, {"theta": 1e6}),
        ({}, {"frequencies": 1e4 ** -(np.arange(32) / 32) / 4}),
    ],
)
def test_keys_that_turn_otherwise_than_their_layer_says_are_refused(said, real):
    sample = qkv(replace(LAYER, rope=kv.Rope(**real)), range(256))
    with pytest.raises(kv.UnsupportedError, match="do not turn as"):
        kv.Calibration.from_samples([replace(LAYER, rope=kv.Rope(**said))], [(0, *sample)])


def test_a_layer_must_say_how_its_keys_turn():
    with pytest.raises(kv.UnsupportedError, match="that of layer 0 is unknown"):
        kv.Calibration.from_samples([replace(LAYER, rope=None)], [(0, *SAMPLE)])


def test_samples_of_zeros_give_a_calibration_that_works():
    calibration = kv.Calibration.from_samples([LAYER], [(0, *(0 * x for x in SAMPLE))])
    cache = make(calibration=calibration)
    feed(cache, {cache.begin(): [0] * 9})


def test_a_saved_sequence_needs_the_same_calibration(tmp_path):
    cache = make(model_id="m")
    feed(cache, {(seq := cache.begin()): [0] * 70})
    seq.save(path := tmp_path / "s")
    other = make(model_id="m")
    assert (feed(other, {other.load(path): [1]}) == feed(cache, {seq: [1]})).all()
    for calibration in (None, calibrated(LAYER, seed=5)):
        with pytest.raises(kv.InvalidInputError, match="was saved with the calibration"):
            make(model_id="m", calibration=calibration).load(path)


def test_a_store_serves_only_the_same_calibration(tmp_path):
    def reused(calibration):
        cache = make(model_id="m", store=tmp_path, calibration=calibration)
        with cache, cache.begin(range(100)) as seq:
            for chunk in seq.chunks():
                feed(cache, {seq: chunk})
        return seq.reuse.length > 0

    order = [calibrated(LAYER), None, calibrated(LAYER, seed=5)] * 2
    assert list(map(reused, order)) == [False] * 3 + [True] * 3


def test_with_float_formats_it_changes_no_byte_of_a_file(tmp_path):
    for name, calibration in (("with", calibrated(LAYER)), ("without", None)):
        cache = make(format="f16", model_id="m", calibration=calibration)
        with cache.step({(seq := cache.begin()): [0] * 4}) as step:
            step.write(0, *normal(2, 4, 2, 64))
        seq.save(tmp_path / name)
    assert (tmp_path / "with").read_bytes() == (tmp_path / "without").read_bytes()


def test_the_engine_resends_to_the_bit_and_knows_another_models_calibration():
    model, other = (tiny_model(["window", "recurrent", "full"], seed=seed) for seed in (0, 1))
    calibration = model.calibrate(np.reshape(tokens(128), (2, 64)) % 256)
    cache = kv.Cache(model.layers, 256, k="tq4", v="tq4", calibration=calibration)
    logits = []
    for reused in (0, 49):
        with cache.begin(range(50)) as seq:
            assert len(seq) == reused
            logits.append(model.prefill(cache, seq))
    assert (logits[0] == logits[1]).all()
    with pytest.raises(kv.InvalidInputError, match="other weights"):
        other.prefill(cache, cache.begin([1]))
