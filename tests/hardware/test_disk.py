"""Tensors in a scratch file."""

import ctypes
import errno
import mmap
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from mpipe.errors import UserError
from mpipe.hardware import disk
from mpipe.hardware.disk import ScratchFile


def test_views_and_copies_do_what_they_do_in_ram(tmp_path):
    file = ScratchFile(tmp_path)
    before, own, after = (
        file.zeros(*each) for each in (((3,), torch.uint8), ((6, 4), torch.float32), ((5,), torch.half))
    )
    plain, values = torch.zeros(6, 4), torch.arange(8.0).view(4, 2).T
    for tensor in (own, plain):
        tensor.narrow(0, 1, 2).copy_(values.bfloat16())
        tensor.view(-1).split(5)[4].copy_(torch.ones(4))
        tensor[2:3].zero_()
    assert own.cpu().equal(plain)
    assert torch.empty(2, 4, dtype=torch.float64).copy_(own[1:3]).equal(plain[1:3].double())
    assert own.view(torch.uint8)[1].cpu().equal(plain.view(torch.uint8)[1])
    assert not (before.cpu().any() or after.cpu().any())


def test_arithmetic_is_refused_and_not_skipped(tmp_path):
    with pytest.raises(NotImplementedError):
        ScratchFile(tmp_path).zeros((4,), torch.float32).add_(1)


def test_two_runs_share_a_folder_and_leave_nothing_in_it(tmp_path):
    tensors = [ScratchFile(tmp_path).zeros((4,), torch.int64).copy_(torch.full((4,), n)) for n in (1, 2)]
    assert [each.cpu().tolist() for each in tensors] == [[1] * 4, [2] * 4]
    assert not list(tmp_path.iterdir())


def test_the_space_is_reserved_and_the_file_of_a_killed_process_has_no_name_to_keep_it(tmp_path):
    script = f"""if True:
        import os, pathlib, signal, torch
        from mpipe.hardware.disk import ScratchFile
        file = ScratchFile(pathlib.Path({str(tmp_path)!r}))
        file.zeros((2**20,), torch.uint8)
        status = os.fstat(file._descriptor)
        print(status.st_nlink, status.st_blocks * 512 >= 2**20, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.split(), list(tmp_path.iterdir())) == (-signal.SIGKILL, ["0", "True"], [])


def cached_bytes(file):
    pages = np.zeros(file.size // mmap.PAGESIZE, np.uint8)
    with mmap.mmap(file._descriptor, file.size) as mapped:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(file.size), pages.ctypes) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


def test_the_page_cache_stays_bounded(tmp_path, monkeypatch):
    if disk.is_in_ram(tmp_path):
        pytest.skip("the page cache is all that a tmpfs has")
    monkeypatch.setattr(disk, "PAGE_CACHE_BYTES", limit := 2**20)
    file, values, seen = ScratchFile(tmp_path), torch.ones(limit // 4, dtype=torch.uint8), []
    blocks = file.zeros((16 * limit,), torch.uint8).split(len(values))
    for destination, source in [*((block, values) for block in blocks), *((values, block) for block in blocks)]:
        destination.copy_(source)
        seen.append(cached_bytes(file))
    assert 0 < max(seen) <= limit


@pytest.mark.parametrize("call", ["pwritev", "preadv", "fdatasync"])
def test_one_failure_spoils_the_file_for_good(tmp_path, call):
    file = ScratchFile(tmp_path)
    tensor = file.zeros((4,), torch.float32)
    with mock.patch.object(os, call, side_effect=OSError(errno.EIO, "Input/output error")):
        tensor.copy_(torch.ones(4)).cpu()
        file.drop_pages()
    with pytest.raises(UserError, match="has failed: Input/output error"):
        file.check()


def test_an_error_in_work_that_nothing_waits_for_is_not_lost(tmp_path):
    file = ScratchFile(tmp_path)
    file.in_background(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        file.check()


def test_released_space_is_free_while_its_tensors_live(tmp_path):
    file = ScratchFile(tmp_path)
    tensor = file.zeros((2**20,), torch.uint8)
    file.release()
    tensor.zero_()
    assert os.fstat(file._descriptor).st_blocks == 0


def test_short_reads_and_writes_are_continued(tmp_path):
    def short(real):
        return lambda descriptor, buffers, offset: real(descriptor, [buffers[0][:3]], offset)

    with mock.patch.multiple(os, preadv=short(os.preadv), pwritev=short(os.pwritev)):
        assert ScratchFile(tmp_path).zeros((5,), torch.int64).copy_(torch.arange(5)).cpu().tolist() == [0, 1, 2, 3, 4]


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write to offload_dir .*file/inner: Not a directory"):
        ScratchFile(tmp_path / "file" / "inner")
