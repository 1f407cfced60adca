//! gzip that can be entered between any two blocks, given the 32 KiB before that point.

use std::ffi::c_int;
use std::io::{self, BufRead, Read};

use libz_rs_sys as z;

use super::index::WINDOW;

const WITH_HEADER: c_int = 15 + 16;
const RAW: c_int = -15;
const TRAILER: usize = 8;
/// Bits of `data_type`, after an `inflate` with `Z_BLOCK`.
const UNUSED_BITS: c_int = 63;
const LAST_BLOCK: c_int = 64;
const BETWEEN_BLOCKS: c_int = 128;

/// Reads one member after another.
pub struct Gunzip<R> {
    input: R,
    /// Boxed, because zlib may remember its address.
    stream: Box<z::z_stream>,
    consumed: u64,
    is_raw: bool,
    has_ended: bool,
}

fn check(code: c_int) -> io::Result<()> {
    match code {
        z::Z_OK => Ok(()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "its gzip data is invalid")),
    }
}

impl<R: BufRead> Gunzip<R> {
    pub fn new(input: R) -> io::Result<Self> {
        Self::start(input, WITH_HEADER)
    }

    /// Starts at a point that [`Self::boundary`] has named.
    pub fn resume(mut input: R, bits: u8, window: &[u8]) -> io::Result<Self> {
        let mut first = [0];
        if bits > 0 {
            input.read_exact(&mut first)?;
        }
        let mut this = Self::start(input, RAW)?;
        let value = c_int::from(first[0]) >> (8 - bits);
        // SAFETY: the stream is initialised, and zlib copies the window.
        unsafe {
            check(z::inflatePrime(&mut *this.stream, bits.into(), value))?;
            check(z::inflateSetDictionary(
                &mut *this.stream,
                window.as_ptr(),
                window.len() as u32,
            ))?;
        }
        Ok(this)
    }

    fn start(input: R, kind: c_int) -> io::Result<Self> {
        let mut stream = Box::<z::z_stream>::default();
        let size = size_of::<z::z_stream>() as c_int;
        // SAFETY: the stream is the default one, which asks for the default allocator.
        check(unsafe { z::inflateInit2_(&mut *stream, kind, z::zlibVersion(), size) })?;
        Ok(Self { input, stream, consumed: 0, is_raw: kind == RAW, has_ended: false })
    }

    /// Unpacks up to the end of a block, which may give no byte. Returns nothing at the end.
    pub fn step(&mut self, out: &mut [u8]) -> io::Result<Option<usize>> {
        if self.has_ended {
            if std::mem::take(&mut self.is_raw) {
                self.input.read_exact(&mut [0; TRAILER])?;
            }
            if self.input.fill_buf()?.is_empty() {
                return Ok(None);
            }
            // SAFETY: the stream is initialised.
            check(unsafe { z::inflateReset2(&mut *self.stream, WITH_HEADER) })?;
            self.has_ended = false;
        }
        let (input, stream) = (self.input.fill_buf()?, &mut *self.stream);
        let (offered, room) = (input.len().min(1 << 30), out.len().min(1 << 30));
        (stream.next_in, stream.avail_in) = (input.as_ptr(), offered as u32);
        (stream.next_out, stream.avail_out) = (out.as_mut_ptr(), room as u32);
        // SAFETY: the stream is initialised, and names two buffers that are borrowed until it returns.
        let code = unsafe { z::inflate(stream, z::Z_BLOCK) };
        let (taken, given) = (offered - stream.avail_in as usize, room - stream.avail_out as usize);
        self.input.consume(taken);
        self.consumed += taken as u64;
        match code {
            z::Z_STREAM_END => self.has_ended = true,
            z::Z_BUF_ERROR if offered == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            // A block can be empty, and lie within bits that have been taken already.
            z::Z_BUF_ERROR => {}
            code => check(code)?,
        }
        Ok(Some(given))
    }

    /// If a block starts here: the bytes consumed, and how many bits of the last one are the block's.
    pub fn boundary(&self) -> Option<(u64, u8)> {
        let state = self.stream.data_type;
        let is_between = !self.has_ended && state & (BETWEEN_BLOCKS | LAST_BLOCK) == BETWEEN_BLOCKS;
        (is_between && state & UNUSED_BITS < 8)
            .then_some((self.consumed, (state & UNUSED_BITS) as u8))
    }
}

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while !out.is_empty() {
            match self.step(out)? {
                Some(0) => {}
                len => return Ok(len.unwrap_or(0)),
            }
        }
        Ok(0)
    }
}

impl<R> Drop for Gunzip<R> {
    fn drop(&mut self) {
        // SAFETY: the stream is initialised, and is not used again.
        unsafe { z::inflateEnd(&mut *self.stream) };
    }
}

/// The window at the end of `bytes`, if they are enough for one.
pub fn window_after(bytes: &[u8]) -> Option<&[u8]> {
    bytes.get(bytes.len().checked_sub(WINDOW)?..)
}
