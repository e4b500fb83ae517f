"""HDF5 files, as h5py and netCDF write them. The library caches the file's tables, and would write stale ones back.

A flush records the file's length in the superblock, so that tells which is the newer: the disk or the cache.
"""

import gc
import os
import sys
from typing import Any

from safe_torch.base.objects import instances_of, is_a
from safe_torch.worker.descriptors.changed.handle import CHANGED, Handle

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WHERE_ADDRESSES_BEGIN = {0: 24, 1: 28, 2: 12, 3: 12}  # by the superblock's version
_HAS_LIVE_READERS = 4  # SWMR, whose readers look beyond the recorded length


def flushed_length(handle: Handle) -> int | None:
    """None for any other format."""
    block = handle.read(0, 64)
    if len(block) < 64 or not block.startswith(_SIGNATURE) or block[8] not in _WHERE_ADDRESSES_BEGIN:
        return None
    width = block[13] if block[8] < 2 else block[9]
    return int.from_bytes(block[_WHERE_ADDRESSES_BEGIN[block[8]] + 2 * width :][:width], "little")


def cache_is_newer(handle: Handle, flushed: int) -> bool:
    """Nothing was flushed since the snapshot. Nobody can read what was added, and the cache may hold earlier work."""
    if handle.was_closed or flushed > handle.entry.size or handle.growth < 0:
        return False
    version, _, _, flags = handle.read(8, 4)
    if version == 3 and flags & _HAS_LIVE_READERS:
        return False
    # A flush that left the length alone shows nowhere, so only a length that was already out of date is proof.
    return flushed < handle.entry.size or any(file.id.get_filesize() > flushed for file in _h5py_files_on(handle))


def _h5py_files_on(handle: Handle) -> list[Any]:
    return [item for item in _h5py_objects_on(handle) if isinstance(item, sys.modules["h5py"].File)]


def _h5py_objects_on(handle: Handle) -> list[Any]:
    if not (h5py := sys.modules.get("h5py")):
        return []
    found = []
    for item in instances_of(h5py.HLObject):
        if "_id" in vars(item) and item.id.valid:
            file = h5py.h5i.get_file_id(item.id)
            if file.get_access_plist().get_driver() == h5py.h5fd.SEC2 and file.get_vfd_handle() == handle.number:
                found.append(item)
    return found


def close_netcdf(handle: Handle) -> None:
    """Without a trace. While it is open, HDF5 would serve anyone who opens that file from the same stale cache."""
    path = handle.entry.path
    datasets = (
        [item for item in gc.get_objects() if is_a(item, "netCDF4", "Dataset")] if "netCDF4" in sys.modules else []
    )
    if stale := [
        each for each in datasets if each.isopen() and not each.parent and os.path.realpath(each.filepath()) == path
    ]:
        handle.entry.owners += stale
        handle.call_lost(CHANGED)
        handle.divert_for_good()
        for dataset in stale:
            dataset.close()


def open_afresh(handle: Handle) -> bool:
    """Closes h5py's file without a trace, and points its objects at the file as it is. False if h5py has no part."""
    if not (objects := _h5py_objects_on(handle)):
        return False
    h5py, path = sys.modules["h5py"], os.readlink(f"/proc/self/fd/{handle.number}")
    handle.entry.owners += objects
    names = [(item, item.name) for item in objects]
    stale = h5py.File(h5py.h5i.get_file_id(objects[0].id))
    access = stale.id.get_access_plist()
    handle.call_lost(CHANGED)
    handle.divert_for_good()
    h5py.h5i.get_file_id(stale.id)._close_open_objects(h5py.h5f.OBJ_ALL & ~h5py.h5f.OBJ_FILE)
    for file in h5py.h5f.get_obj_ids(stale.id, h5py.h5f.OBJ_FILE):
        while file.valid:
            h5py.h5i.dec_ref(file)
    h5py._objects.nonlocal_close()

    def reopen() -> None:
        mode = h5py.h5f.ACC_RDONLY if handle.restoration.occasion == "undo" else h5py.h5f.ACC_RDWR
        fresh = h5py.File(h5py.h5f.open(os.fsencode(path), mode, fapl=access))
        for item, name in names:
            if isinstance(item, h5py.File) or (name and name in fresh):
                like = h5py.File(fresh.id) if isinstance(item, h5py.File) else fresh[name]
                if isinstance(item, type(like)):
                    vars(item).update(vars(like))

    if handle.restoration.relatives.present_worker:  # which has the file locked
        handle.restoration.once_alone.append(reopen)
        handle.entry.owners = []
    else:
        reopen()
        handle.entry.owners = [item for item in objects if not item.id.valid]
    if not handle.entry.owners:
        handle.forget()
    return True
