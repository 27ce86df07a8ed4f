"""Split layers against the serial ones, on real Gloo ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import taut
from taut.sphere import distributed
from taut.sphere.distributed import groups
from taut.sphere.distributed.exchange import pieces_of


@pytest.mark.parametrize(("polar", "azimuth"), [(2, 1), (1, 2), (2, 2), (4, 1), (1, 3)])
def test_ranks_agree_with_the_serial_layer(device, polar, azimuth):
    if device == "cuda" and (polar, azimuth) != (2, 2):
        pytest.skip("the exchange does not depend on the device")
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={polar * azimuth}", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    process = subprocess.run(
        [sys.executable, *launcher, *meeting, Path(__file__).with_name("ranks.py"), str(polar), device],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert process.returncode == 0, process.stderr[-4000:]
    assert process.stdout.count("agreed") == polar * azimuth


def test_only_the_halo_is_exchanged(monkeypatch):
    for name, value in {"polar_group_size": 4, "polar_group_rank": 1, "azimuth_group_size": 2}.items():
        monkeypatch.setattr(groups, name, lambda value=value: value)
    received = []
    monkeypatch.setattr(torch.distributed, "all_to_all_single", lambda out, *_: received.append(out.numel()))
    layer = distributed.DistributedDiscreteContinuousConvS2(1, 1, (181, 360), (181, 360), 3, theta_cutoff=0.04)
    assert layer(torch.zeros(1, 1, 45, 180)).shape == (1, 1, 45, 180)
    assert received == [2 * 2 * 180, 49 * (192 - 180)]  # Two rows on either side, then the ring's padding.
    with pytest.raises(taut.Error, match=r"tile, of shape \(batch, 1, 45, 180\)"):
        layer(torch.zeros(1, 1, 181, 360))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(-30, 30), st.integers(0, 40))
def test_pieces_cover_what_is_wanted(sizes, start, length):
    owned = torch.arange(sum(sizes)).split(sizes)
    got = []
    for owner, there, here, count in pieces_of(range(start, start + length), sizes):
        assert here == len(got)
        got += owned[owner][there : there + count].tolist()
    assert got == [index % sum(sizes) for index in range(start, start + length)]


def test_split_rule():
    assert distributed.compute_split_shapes(11, 4) == [3, 3, 3, 2]
    with pytest.raises(RuntimeError, match="cannot split 3"):
        distributed.compute_split_shapes(3, 4)


def test_groups_registered_with_torch_harmonics(monkeypatch):
    peer = pytest.importorskip("torch_harmonics.distributed")
    assert (distributed.is_initialized(), distributed.polar_group_size()) == (False, 1)
    for name, value in {"is_initialized": True, "polar_group": "rows", "azimuth_group": None}.items():
        monkeypatch.setattr(peer, name, lambda value=value: value)
    assert (distributed.polar_group(), distributed.is_distributed_azimuth()) == ("rows", False)
