//! What an image may make us hold or do. `docs/images.md` states these.

use std::fmt;
use std::io::{self, Read};
use std::marker::PhantomData;
use std::sync::{Mutex, MutexGuard};

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

/// A manifest, or any other small answer.
pub const DOCUMENT: u64 = 4 << 20;
pub const LAYERS: usize = 256;
/// In a layer, and in the whole image.
pub const FILES: usize = 2_000_000;
/// A layer's table of contents, or all the names and attributes in it.
pub const TABLE: u64 = 256 << 20;
/// The indexes of all layers of an image, in memory.
pub const TABLES: u64 = 512 << 20;
/// A layer, packed or unpacked.
pub const LAYER: u64 = 256 << 30;
/// What is checked by one digest, and so held in memory at once.
pub const CHUNK: u64 = 64 << 20;
pub const PATH: usize = 4095;
pub const NAME: usize = 255;
/// The extended attributes of one file, and any one header of a tar.
pub const HEADER: usize = 1 << 20;
pub const XATTR: usize = 64 << 10;

/// A table takes several times its size while it is parsed, so only one is at a time.
pub fn turn_to_parse() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    crate::lock(&TURN)
}

/// All of `input`, or nothing if that is more than `limit`.
pub fn read_at_most(input: impl Read, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    input.take(limit + 1).read_to_end(&mut bytes)?;
    Ok((bytes.len() as u64 <= limit).then_some(bytes))
}

/// Reads a list, and stops at [`FILES`] items: a few bytes of input can make a large item.
pub fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    struct List<T>(PhantomData<T>);
    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
            let mut list = Vec::new();
            while let Some(item) = items.next_element()? {
                if list.len() == FILES {
                    return Err(Error::custom(format_args!("it has more than {FILES} entries")));
                }
                list.push(item);
            }
            Ok(list)
        }
    }
    input.deserialize_seq(List(PhantomData))
}
