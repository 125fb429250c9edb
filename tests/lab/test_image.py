import bz2
import gzip
import itertools
import lzma
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.lab.disks import MIB, patch, small_image
from fixtures.lab.host import run
from pytest_npu.board.lab.disk import scan
from pytest_npu.board.lab.image import Image, zstd
from pytest_npu.errors import UsageError

PACKERS = {".zst": zstd, ".gz": gzip, ".bz2": bz2, ".xz": lzma}
BANNER = "Linux version 6.12.34-lts-next (oe-user@oe-host) (gcc (GCC) 14.3.0) #1 SMP PREEMPT Jul 1"


def opened(path, bootloader=None):
    return Image.open(path, bootloader, lambda _: None)


def packed(image, suffix):
    path = image.with_name(image.name + suffix)
    path.write_bytes(PACKERS[suffix].compress(image.read_bytes()))
    return path


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_image_is_the_same_image(image, suffix):
    found = opened(packed(image, suffix))
    assert found.digest == opened(image).digest
    assert found.bmap.name == "small.wic.bmap"
    assert found.raw().read_bytes() == image.read_bytes()


@pytest.mark.parametrize("suffix", ["", *PACKERS])
def test_a_truncated_image_is_refused(image, suffix):
    path = packed(image, suffix) if suffix else image
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UsageError, match=f"{re.escape(path.name)} is truncated"):
        Image.open(path)


def test_an_image_that_was_cut_before_it_was_compressed_is_refused(image):
    image.write_bytes(image.read_bytes()[: 2 * MIB])
    with pytest.raises(UsageError, match=f"has {2 * MIB} bytes, and its partitions end at"):
        Image.open(packed(image, ".zst"))


def test_damage_inside_the_compressed_data_is_found(image):
    path = packed(image, ".gz")
    patch(path, path.stat().st_size - 6, b"??")
    with pytest.raises(UsageError, match="is damaged"):
        Image.open(path)


def test_links_lead_to_the_image_and_its_map(image, tmp_path):
    deploy = tmp_path / "deploy"
    deploy.mkdir()
    (deploy / "latest.wic.zst").symlink_to(packed(image, ".zst"))
    found = opened(deploy / "latest.wic.zst")
    assert (found.path.name, found.bmap.name) == ("small.wic.zst", "small.wic.bmap")


def test_a_block_map_stands_for_the_image_beside_it(image):
    assert opened(image.with_name("small.wic.bmap")).path == image


def test_a_name_that_hides_the_compression_does_not_reach_the_tools(image):
    found = opened(packed(image, ".gz").rename(image.with_name("blob")))
    assert found.for_bmaptool().read_bytes() == image.read_bytes()


def test_the_block_map_of_another_build_is_refused(image):
    Image.open(image)
    patch(image, MIB + 1500, b"another build")
    with pytest.raises(UsageError, match=r"small\.wic\.bmap does not fit .* checksum"):
        Image.open(image)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "is not a file"),
        (lambda path: path.symlink_to("old.wic"), "is a link to old.wic, which does not exist"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("<html>404</html>" * 99), "has no partition table"),
    ],
)
def test_what_is_no_image_is_named(tmp_path, make, message):
    make(tmp_path / "x.wic")
    with pytest.raises(UsageError, match=message):
        Image.open(tmp_path / "x.wic")


def test_a_broken_block_map_is_named(image):
    image.with_name("small.wic.bmap").write_text("<bmap>")
    with pytest.raises(UsageError, match=r"block map .* cannot be read"):
        Image.open(image)


def test_the_bootloader_is_checked_and_counts(image, tmp_path):
    loader = tmp_path / "imx-boot"
    with pytest.raises(UsageError, match=r"bootloader .* does not exist"):
        Image.open(image, loader)
    loader.touch()
    with pytest.raises(UsageError, match=r"bootloader .* is empty"):
        Image.open(image, loader)
    loader.write_bytes(b"boot")
    assert opened(image, loader).digest != opened(image).digest


def test_an_unchanged_image_is_read_once(image, said):
    for _ in range(2):
        Image.open(image, None, said.append)
    assert said == ["checking small.wic"]


def test_an_image_that_changes_after_its_check_is_not_unpacked(image):
    found = opened(packed(image, ".gz"))
    patch(image, 5 * MIB, b"new")
    packed(image, ".gz")
    with pytest.raises(UsageError, match="changed after it was checked"):
        found.raw()


@pytest.mark.parametrize(
    "table",
    [
        "label: gpt\nstart=1MiB, size=1MiB\nstart=5MiB, size=2MiB\n",
        "label: dos\nstart=1MiB, type=5\nstart=2MiB, size=1MiB\nstart=5MiB, size=2MiB\n",
    ],
    ids=["gpt", "logical"],
)
def test_the_root_is_found_in_each_kind_of_table(image, table):
    small_image(image, table, root_mib=5)
    header = run("dumpe2fs", "-h", f"{image}?offset={5 * MIB}").decode()
    [found] = opened(image).contents.filesystems
    assert re.search(r"Filesystem UUID: +(\S+)", header)[1] in found


def test_how_the_stream_is_cut_does_not_matter(image):
    patch(image, MIB + 9000, f"{BANNER}\n\0".encode())
    data = image.read_bytes()[: MIB + 10000]
    whole = scan([data])
    assert (whole.kernels, len(whole.filesystems)) == ([BANNER], 1)

    @settings(max_examples=40)
    @given(st.sets(st.integers(1, 600) | st.integers(MIB, MIB + 9200), max_size=30))
    def check(cuts):
        edges = [0, *sorted(cuts), len(data)]
        assert scan(data[a:b] for a, b in itertools.pairwise(edges)) == whole

    check()


@given(st.binary(min_size=64, max_size=64), st.binary(max_size=200))
def test_no_partition_table_breaks_the_reader(entries, header):
    data = (bytes(446) + entries + b"\x55\xaa" + b"EFI PART" + header).ljust(4096, b"\1")
    assert scan([data]).size == 4096
