//! Seeded tests of indexes: whatever is scanned can be read back from any point, and no table,
//! however damaged, gives wrong bytes or a panic.

use std::collections::HashMap;
use std::io::{BufReader, Write};
use std::process::{Command, Stdio};

use super::index::{self, Codec, Index, Kind, WINDOW};
use super::scan::scan;
use crate::Digest;

/// Text, noise and zeros, which give deflate's three kinds of block and very long ones.
fn content(chance: &mut fastrand::Rng) -> Vec<u8> {
    let len = chance.usize(..1 << 21);
    match chance.u8(..4) {
        0 => vec![0; 2 * len],
        1 => (0..len / 4).map(|_| chance.u8(..)).collect(),
        _ => (0..len).map(|_| b"abcdefg \n"[chance.usize(..9)]).collect(),
    }
}

fn tar(files: &[Vec<u8>]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (number, file) in files.iter().enumerate() {
        let mut header = tar::Header::new_gnu();
        header.set_size(file.len() as u64);
        builder.append_data(&mut header, format!("{number:0120}"), &file[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut input = tempfile::NamedTempFile::new().unwrap();
    input.write_all(bytes).unwrap();
    Command::new("gzip")
        .args(["-1", "-c"])
        .arg(input.path())
        .stderr(Stdio::inherit())
        .output()
        .unwrap()
        .stdout
}

struct Scanned {
    index: Index,
    chunks: HashMap<Digest, Vec<u8>>,
    windows: Vec<u8>,
}

fn scanned(blob: &[u8], step: usize) -> Scanned {
    let (mut chunks, mut windows) = (HashMap::new(), Vec::new());
    let keep = &mut |digest: &Digest, bytes: &[u8]| Ok(_ = chunks.insert(*digest, bytes.to_vec()));
    let index =
        scan(BufReader::with_capacity(step, blob), blob.len() as u64, keep, &mut windows).unwrap();
    assert_eq!(index.check(blob.len() as u64), Ok(()));
    Scanned { index, chunks, windows }
}

/// The last chunk of those that it takes to get `chunk`.
fn read(index: &Index, blob: &[u8], windows: &[u8], chunk: usize) -> Option<Vec<u8>> {
    let (chunks, bytes) = index.cover(chunk..chunk + 1);
    let window = match &index.span_of(chunk).resume {
        Some(resume) => zstd::bulk::decompress(
            windows.get(resume.window.start as usize..resume.window.end as usize)?,
            WINDOW,
        )
        .ok()?,
        None => Vec::new(),
    };
    let (part, mut last) = (&blob[bytes.start as usize..bytes.end as usize], None);
    let deliver = &mut |_: &_, bytes| {
        last = Some(bytes);
        Ok(())
    };
    index.unpack(chunks, part, &window, deliver).ok().and(last)
}

#[test]
fn every_chunk_can_be_read_alone_and_the_files_are_where_the_index_says() {
    for seed in 0..4 {
        let chance = &mut fastrand::Rng::with_seed(seed);
        let files: Vec<_> = (0..5).map(|_| content(chance)).collect();
        let plain = tar(&files);
        let (front, back) = plain.split_at(chance.usize(..plain.len()));
        let members = [gzip(front), gzip(&[]), gzip(back)].concat();
        for (codec, blob) in [
            (Codec::Gzip, members),
            (Codec::Zstd, zstd::encode_all(&plain[..], 1).unwrap()),
            (Codec::None, plain),
        ] {
            let Scanned { index, chunks, windows } = scanned(&blob, 64 << 10);
            assert_eq!(index.codec, codec);
            assert_eq!(index.spans.len() > 1, codec != Codec::Zstd, "seed {seed}");
            let mut stream = Vec::new();
            for (number, chunk) in index.chunks.iter().enumerate() {
                let bytes = read(&index, &blob, &windows, number);
                assert!(
                    bytes.as_ref() == chunks.get(&chunk.digest),
                    "seed {seed}, {codec:?}, chunk {number}"
                );
                stream.extend(bytes.unwrap());
            }
            let found = index.entries.iter().map(|entry| match entry.kind {
                Kind::File { start, len } => &stream[start as usize..][..len as usize],
                _ => panic!("{entry:?}"),
            });
            assert!(found.eq(files.iter()), "seed {seed}, {codec:?}");
            // But for the end of the tar, how the bytes arrive makes no difference.
            let (slowly, most) = (scanned(&blob, 97).index, index.chunks.len() - 2);
            assert!(slowly.chunks[..most] == index.chunks[..most], "seed {seed}, {codec:?}");
        }
    }
}

#[test]
fn a_false_table_is_refused_or_gives_only_bytes_with_their_digest() {
    let chance = &mut fastrand::Rng::with_seed(1);
    let blob = gzip(&tar(&[vec![7; 5000], (0..1 << 20).map(|_| chance.u8(..4)).collect()]));
    let Scanned { index, windows, .. } = scanned(&blob, 4096);
    let (table, mut refused) = (postcard::to_stdvec(&index).unwrap(), 0);
    for _ in 0..400 {
        let mut table = table.clone();
        (0..3).for_each(|_| *chance.choice(&mut table).unwrap() = chance.u8(..));
        let index = Index::from_table(&zstd::encode_all(&table[..], 1).unwrap());
        let Some(index) = index.ok().filter(|index| index.check(blob.len() as u64).is_ok()) else {
            refused += 1;
            continue;
        };
        let _ = crate::tree::Merger::new().add_layer(&index.entries);
        if let Some(chunk) = chance.choice(0..index.chunks.len())
            && let Some(bytes) = read(&index, &blob, &windows, chunk)
        {
            assert_eq!(Digest::of(bytes), index.chunks[chunk].digest);
        }
    }
    assert!((1..400).contains(&refused), "{refused}");
}

#[test]
fn an_index_of_format_1_still_reads_its_layer() {
    let fixtures = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures"));
    let path = &crate::files::list(&fixtures.join("cache-1/content-1/indexes"))[0];
    let (blob, stored) =
        (std::fs::read(fixtures.join("layer.tar.gz")).unwrap(), std::fs::read(path).unwrap());
    let table = index::read_table(&std::fs::File::open(path).unwrap()).unwrap();
    let index = Index::from_table(&table).unwrap();
    assert_eq!(index.check(blob.len() as u64), Ok(()));
    assert_eq!(index.entries, scanned(&blob, 4096).index.entries);
    let last = index.chunks.len() - 1;
    assert!(index.span_of(last).resume.is_some() && read(&index, &blob, &stored, last).is_some());
}
