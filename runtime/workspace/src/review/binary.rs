//! Git's encoding of a file that is not text.

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// The first letter of a line gives the number of its bytes, from 1.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// `git apply` takes a binary patch only with the full names of both blobs.
pub fn blob_name(bytes: Option<&[u8]>) -> String {
    let Some(bytes) = bytes else { return "0".repeat(40) };
    let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    hash.update(format!("blob {}\0", bytes.len()).as_bytes());
    hash.update(bytes);
    hex::encode(hash.finish())
}

/// A hunk that holds all of `bytes`, deflated and in base 85.
pub fn literal(bytes: &[u8]) -> String {
    let mut text = format!("literal {}\n", bytes.len());
    for line in miniz_oxide::deflate::compress_to_vec_zlib(bytes, 1).chunks(LENGTHS.len()) {
        text.push(LENGTHS[line.len() - 1].into());
        for group in line.chunks(4) {
            let mut word = [0; 4];
            word[..group.len()].copy_from_slice(group);
            let digit = |place| DIGITS[(u32::from_be_bytes(word) / 85u32.pow(place) % 85) as usize];
            text.extend((0..5).rev().map(digit).map(char::from));
        }
        text.push('\n');
    }
    text
}
