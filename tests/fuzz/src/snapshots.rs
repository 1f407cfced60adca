//! A checkpoint's envelope, its memory, and the saved state of file servers and devices.
//!
//! Checksums only stop accidents, so most inputs are given the right one.

use std::io::Seek;
use std::sync::LazyLock;

use ciborium::Value;
use pvisor_fs::Caching;
use pvisor_memory::{Footprint, GuestRam, HUGE_PAGE_SIZE, Layout, PageIndex};
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use crate::envelope::{seal, unseal};
use crate::exports::Exports;
use crate::forge::forge;
use crate::input::{Input, bytes, join};
use crate::{Target, devices, fuse, memory_file};

pub const TARGET: Target = Target { run, seeds };

const ENVELOPE: u8 = 0;
const PAGES: u8 = 1;
const LAYERS: u8 = 2;
const FILES: u8 = 3;
const FORGED_FILES: u8 = 4;
const FORGED_DEVICE: u8 = 5;

/// The other targets' seeds make the state, so that an input is nothing but the edits to it.
static FILE_SCENES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(fuse::with_checkpoints);
static DEVICE_SCENES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(devices::seeds);

macro_rules! fixture {
    ($path:literal) => {
        &include_bytes!(concat!("../../../runtime/", $path))[..]
    };
}

const RAM: [std::ops::Range<u64>; 2] =
    [0..2 * HUGE_PAGE_SIZE, 1 << 32..(1 << 32) + 2 * HUGE_PAGE_SIZE];

fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    match input.u8() % 6 {
        ENVELOPE => envelope(input),
        PAGES => pages(input).is_some(),
        LAYERS => layers(input).is_some(),
        FILES => files(input).is_some(),
        FORGED_FILES => fuse::play(scene(&FILE_SCENES, &mut input), input),
        _ => devices::play(scene(&DEVICE_SCENES, &mut input), input),
    }
}

fn scene<'a>(scenes: &'a [Vec<u8>], input: &mut Input<'_>) -> Input<'a> {
    Input(&scenes[usize::from(input.u8()) % scenes.len()])
}

fn with_checksum(body: &[u8]) -> Vec<u8> {
    bytes![b"pVisorVM", 1u32, xxh3_64(body), body]
}

/// Reads CBOR as if an envelope held it.
fn open<T: DeserializeOwned>(plain: Input<'_>) -> Option<T> {
    unseal(&with_checksum(&zstd::bulk::compress(plain.0, 1).unwrap())[..]).ok()
}

fn envelope(input: Input<'_>) -> bool {
    let _ = unseal::<PageIndex>(input.0);
    let _ = open::<pvisor_vmm::Snapshot>(input);
    let Ok(index) = unseal::<PageIndex>(&with_checksum(input.0)[..]) else { return false };
    let mut file = memory_file(&[]);
    seal(&file, &index).and_then(|()| file.rewind()).unwrap();
    assert_eq!(unseal::<Value>(file).unwrap(), Value::serialized(&index).unwrap());
    true
}

fn pages(mut input: Input<'_>) -> Option<()> {
    let edits = input.step();
    let index: PageIndex = forge(&open(input.step())?, edits)?;
    let parts: Vec<_> = input.steps().take(4).map(|part| memory_file(part.0)).collect();
    let checked = index.check(&parts);
    GuestRam::anonymous(&RAM).unwrap().load_parts(&parts, &index).ok()?;
    assert!(checked.is_ok() && index.parts() <= parts.len().max(1), "what loads fails its check");
    Some(())
}

fn layers(mut input: Input<'_>) -> Option<()> {
    let edits = input.step();
    let (layout, footprint): (Layout, Footprint) = forge(&open(input)?, edits)?;
    let files = [1, 3].map(|size| {
        let file = memory_file(b"layer");
        file.set_len(size * HUGE_PAGE_SIZE).unwrap();
        file
    });
    let ram = GuestRam::over_layers(&RAM, &files, &layout).ok()?;
    for span in ram.populate(&footprint) {
        // A page that is mapped past the end of its file would raise SIGBUS.
        ram.slice(span.end - 1, 1).unwrap().copy_to(&mut [0u8]);
    }
    let usage = ram.usage().unwrap();
    assert!(usage.private + usage.shared <= 4 * HUGE_PAGE_SIZE, "{usage:?}");
    Some(())
}

fn files(mut input: Input<'_>) -> Option<()> {
    let (saved, exports) = (open(input.step())?, Exports::new());
    exports.server(Caching::Shared, 32).restore(&saved, &mut input.0).ok()
}

fn cbor(state: &impl serde::Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(state, &mut bytes).unwrap();
    bytes
}

fn seeds() -> Vec<Vec<u8>> {
    let (index, image) =
        (fixture!("memory/fixtures/index-1.cbor"), fixture!("memory/fixtures/memory-1.img"));
    let later = [
        &[PAGES][..],
        fixture!("memory/fixtures/index-1-later.cbor"),
        fixture!("memory/fixtures/memory-1-later.img"),
        image,
    ];
    let span = |start: u64, end: u64| serde_json::json!({"start": start << 12, "end": end << 12});
    let footprint = serde_json::json!({
        "written": [span(1, 2)], "mapped": [span(0, 9)], "sparse": [span(0, 2048)],
    });
    let layers = cbor(&([(span(0, 4), 0), (span(2, 1030), 1)], footprint));
    let (saved, contents) = fuse::saved();
    let mut seeds = vec![
        bytes![ENVELOPE, zstd::bulk::compress(index, 1).unwrap()],
        join(&[vec![PAGES], index.into(), image.into()]),
        join(&later.map(Vec::from)),
        join(&[vec![LAYERS], layers]),
        bytes![FILES, join(&[cbor(&saved), contents])],
    ];
    seeds.extend((0..FILE_SCENES.len()).map(|scene| vec![FORGED_FILES, scene as u8]));
    seeds.extend((0..DEVICE_SCENES.len()).map(|scene| vec![FORGED_DEVICE, scene as u8]));
    seeds
}
