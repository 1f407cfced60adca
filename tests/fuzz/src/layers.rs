//! Layers in each format, and stored indexes: from their bytes to a tree, and to checked chunks.

use std::io;
use std::ops::Range;

use pvisor_image::Digest;
use pvisor_image::fuzzing::{
    Codec, Index, Layer, Source, WINDOW, estargz, merge, scan, zstd_chunked,
};
use serde_json::json;
use tar::{EntryType, Header};

use crate::Target;
use crate::input::{Input, bytes};

pub const TARGET: Target = Target { run, seeds };

/// The input is the layer.
const BLOB: u8 = 0;
/// The input is a tar, whose headers get the right checksums.
const TAR: u8 = 1;
/// The input is a table of contents, which is packed and vouched for.
const ESTARGZ: u8 = 2;
const ZSTD_CHUNKED: u8 = 3;
/// The input is the end of an eStargz layer, with the table of the seeds.
const ESTARGZ_TAIL: u8 = 4;
/// The input is the table of a stored index for [`FIXTURE`], unpacked.
const TABLE: u8 = 5;

const FIXTURE: &[u8] = include_bytes!("../../../runtime/image/fixtures/layer.tar.gz");
/// The one file that tables of contents can point to.
const CONTENT: &[u8] = b"0123456789";
/// A few bytes can unpack to far more, which takes time and shows nothing new.
const MOST_UNPACKED: usize = 4 << 20;

fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (kind, data) = (input.u8() % 6, input.0);
    match kind {
        BLOB => scanned(data),
        TAR => scanned(&with_checksums(data)),
        ESTARGZ => from_estargz(&estargz_tail(data), data),
        ZSTD_CHUNKED => from_zstd_chunked(data),
        ESTARGZ_TAIL => from_estargz(data, &toc()),
        _ => {
            let index = Index::from_table(&zstd::bulk::compress(data, 1).unwrap());
            index.ok().and_then(|index| serve(&index, FIXTURE, &fixture().1))
        }
    }
    .is_some()
}

fn index_of(blob: &[u8]) -> Option<(Index, Vec<u8>)> {
    let (mut windows, mut total) = (Vec::new(), 0);
    let keep = &mut |_: &Digest, bytes: &[u8]| {
        total += bytes.len();
        if total > MOST_UNPACKED { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    };
    Some((scan(blob, blob.len() as u64, keep, &mut windows).ok()?, windows))
}

fn fixture() -> &'static (Index, Vec<u8>) {
    static SCANNED: std::sync::OnceLock<(Index, Vec<u8>)> = std::sync::OnceLock::new();
    SCANNED.get_or_init(|| index_of(FIXTURE).unwrap())
}

fn scanned(blob: &[u8]) -> Option<()> {
    let (index, windows) = index_of(blob)?;
    index.check(blob.len() as u64).ok()?;
    assert_eq!(Index::from_table(&index.to_table().unwrap()).as_ref(), Ok(&index));
    if let Some(last) = index.chunks.len().checked_sub(1) {
        assert!(read(&index, blob, &windows, last).is_some(), "what was scanned cannot be read");
    }
    check_tree(&index)
}

fn from_toc(blob: &[u8], codec: Codec, parse: impl Fn(&Layer, Part<'_>) -> Parsed) -> Option<()> {
    let layer =
        Layer { digest: Digest::of(""), size: blob.len() as u64, codec, source: Source::Scan };
    let part = |range: Range<u64>| Ok(Some(blob[range.start as usize..range.end as usize].into()));
    serve(&parse(&layer, &part).ok()??, blob, &[])
}

type Part<'a> = &'a dyn Fn(Range<u64>) -> pvisor_image::Result<Option<Vec<u8>>>;
type Parsed = pvisor_image::Result<Option<Index>>;

fn from_estargz(tail: &[u8], toc: &[u8]) -> Option<()> {
    let blob = [&gzip(CONTENT), tail].concat();
    from_toc(&blob, Codec::Gzip, |layer, part| estargz(part, layer, Digest::of(toc)))
}

fn from_zstd_chunked(toc: &[u8]) -> Option<()> {
    let [file, toc] = [CONTENT, toc].map(|plain| zstd::bulk::compress(plain, 1).unwrap());
    let (digest, start, len) = (Digest::of(&toc), file.len() as u64, toc.len() as u64);
    let blob = [file, toc].concat();
    from_toc(&blob, Codec::Zstd, |layer, part| zstd_chunked(part, layer, digest, start, len))
}

/// Uses an index that someone else has made.
fn serve(index: &Index, blob: &[u8], windows: &[u8]) -> Option<()> {
    index.check(blob.len() as u64).ok()?;
    let tree = check_tree(index);
    read(index, blob, windows, index.chunks.len().checked_sub(1)?).and(tree)
}

fn read(index: &Index, blob: &[u8], windows: &[u8], chunk: usize) -> Option<()> {
    let (chunks, bytes) = index.cover(chunk..chunk + 1);
    let window = match index.span_of(chunk).resume.as_ref().map(|resume| &resume.window) {
        Some(at) => {
            zstd::bulk::decompress(windows.get(at.start as usize..at.end as usize)?, WINDOW).ok()?
        }
        None => Vec::new(),
    };
    let part = &blob[bytes.start as usize..bytes.end as usize];
    let unpacked = index.unpack(chunks, part, &window, &mut |chunk, bytes| {
        assert_eq!(Digest::of(bytes), chunk.digest);
        Ok(())
    });
    unpacked.ok()
}

/// The second half of the entries is a layer above the first.
fn check_tree(index: &Index) -> Option<()> {
    let (lower, upper) = index.entries.split_at(index.entries.len() / 2);
    let tree = merge(&[lower, upper]).ok()?;
    assert!(tree.nodes[0].is_dir());
    for (number, node) in tree.nodes.iter().enumerate() {
        assert!(node.is_dir() || node.children.is_empty());
        for (name, child) in &node.children {
            let is_name = !matches!(&name[..], b"" | b"." | b"..") && name.len() <= 255;
            assert!(is_name && !name.contains(&b'/') && !name.contains(&0), "{name:?}");
            assert_eq!(node.child(name), Some(*child as usize));
        }
        if number < 32 {
            assert_eq!(tree.find(&tree.path(number)), Some(number));
        }
    }
    Some(())
}

fn with_checksums(tar: &[u8]) -> Vec<u8> {
    let mut tar = tar.to_vec();
    for block in tar.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[148] == b'0') {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    tar
}

/// One member with one stored block, which leaves the bytes in the fuzzer's reach.
fn gzip(plain: &[u8]) -> Vec<u8> {
    let shift = |crc: u32, _| (crc >> 1) ^ (0xedb8_8320 * (crc & 1));
    let crc = !plain.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    let (header, len) = (b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x01", plain.len() as u16);
    bytes![header, [len, !len], plain, crc, (plain.len() as u32)]
}

fn entry(kind: EntryType, path: &str, target: &str, data: &[u8]) -> Vec<u8> {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_size(data.len() as u64);
    header.set_path(path).and(header.set_link_name_literal(target)).unwrap();
    header.set_device_major(1).and(header.set_device_minor(3)).unwrap();
    header.set_cksum();
    let mut bytes = [header.as_bytes(), data].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

fn estargz_tail(toc: &[u8]) -> Vec<u8> {
    let footer = format!("{:016x}STARGZ{:13}", gzip(CONTENT).len(), "");
    [gzip(&entry(EntryType::Regular, "stargz.index.json", "", toc)), footer.into()].concat()
}

fn toc() -> Vec<u8> {
    let (front, back) = (Digest::of(&CONTENT[..4]), Digest::of(&CONTENT[4..]));
    let entries = json!([
        {"name": "d/", "type": "dir", "modtime": "2020-01-02T03:04:05.6Z", "xattrs": {"user.a": "dg=="}},
        {"name": "d/f", "type": "reg", "size": 10, "offset": 0, "endOffset": 0, "chunkDigest": front},
        {"name": "d/f", "type": "chunk", "chunkOffset": 4, "innerOffset": 4, "chunkDigest": back},
        {"name": "h", "type": "hardlink", "linkName": "d/f", "mode": 420, "uid": 1},
        {"name": "l", "type": "symlink", "linkName": "d"},
        {"name": "c", "type": "char", "devMajor": 1, "devMinor": 3},
    ]);
    json!({"version": 1, "entries": entries}).to_string().into()
}

fn seeds() -> Vec<Vec<u8>> {
    let pax = b"12 path=d/p\n14 mtime=-1.5\n10 size=2\n9 uid=12\n25 SCHILY.xattr.user.a=v\n";
    let (dir, file) =
        (entry(EntryType::Directory, "d/", "", b""), entry(EntryType::Regular, "d/f", "", CONTENT));
    let tars = [
        [dir.clone(), file.clone(), entry(EntryType::Link, "h", "d/f", b"")],
        [
            entry(EntryType::XHeader, "x", "", pax),
            file.clone(),
            entry(EntryType::Char, "c", "", b""),
        ],
        [
            entry(EntryType::GNULongName, "x", "", b"long/name\0"),
            dir,
            entry(EntryType::Symlink, "l", "d", b""),
        ],
        [
            file,
            entry(EntryType::Regular, "d/.wh..wh..opq", "", b""),
            entry(EntryType::Regular, ".wh.d", "", b""),
        ],
    ]
    .map(|entries| entries.concat());
    let mut seeds = vec![
        bytes![BLOB, FIXTURE],
        bytes![BLOB, gzip(&tars[0][..700]), gzip(&tars[0][700..])],
        bytes![BLOB, zstd::bulk::compress(&tars[1], 1).unwrap()],
        bytes![ESTARGZ, toc()],
        bytes![ZSTD_CHUNKED, toc()],
        bytes![ESTARGZ_TAIL, estargz_tail(&toc())],
        bytes![TABLE, postcard::to_stdvec(&fixture().0).unwrap()],
    ];
    seeds.extend(tars.map(|tar| bytes![TAR, tar]));
    seeds
}
