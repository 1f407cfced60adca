//! Scattered memory that the guest can change at any moment. Whatever is checked is copied first.

use std::ffi::{CStr, CString};

use rustix::io::Errno;
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, IntoBytes};

use crate::Result;
use crate::abi::NAME_MAX;
use crate::nodes::Name;

/// A window on a list of slices. Reading moves its start forward.
#[derive(Clone, Copy)]
pub struct Buffers<'a> {
    slices: &'a [VolatileSlice<'a>],
    start: usize,
    len: usize,
}

impl<'a> Buffers<'a> {
    pub fn new(slices: &'a [VolatileSlice<'a>]) -> Self {
        let len = slices.iter().fold(0usize, |sum, slice| sum.saturating_add(slice.len()));
        Buffers { slices, start: 0, len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Splits off the first `len` bytes.
    pub fn take(&mut self, len: usize) -> Result<Self> {
        let front = Buffers { len, ..*self };
        self.len = self.len.checked_sub(len).ok_or(Errno::INVAL)?;
        self.start += len;
        Ok(front)
    }

    /// The window's pieces in order, none of them empty.
    pub fn pieces(&self) -> impl Iterator<Item = VolatileSlice<'a>> + use<'a> {
        let (mut skip, mut left) = (self.start, self.len);
        self.slices.iter().filter_map(move |slice| {
            let offset = skip.min(slice.len());
            let len = left.min(slice.len() - offset);
            skip -= offset;
            left -= len;
            slice.subslice(offset, len).ok().filter(|piece| !piece.is_empty())
        })
    }

    fn copy_to(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        for piece in self.take(bytes.len())?.pieces() {
            let copied = piece.copy_to(bytes);
            bytes = &mut bytes[copied..];
        }
        Ok(())
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        for piece in self.take(bytes.len())?.pieces() {
            piece.copy_from(bytes);
            bytes = &bytes[piece.len()..];
        }
        Ok(())
    }

    pub fn read<T: FromBytes + IntoBytes>(&mut self) -> Result<T> {
        let mut value = T::new_zeroed();
        self.copy_to(value.as_mut_bytes())?;
        Ok(value)
    }

    pub fn bytes(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut front = self.take(len)?;
        let mut bytes = vec![0; len];
        front.copy_to(&mut bytes)?;
        Ok(bytes)
    }

    /// Reads a NUL-terminated string of at most `max` bytes.
    pub fn string(&mut self, max: usize) -> Result<CString> {
        let bytes = { *self }.bytes(self.len.min(max + 1))?;
        let unterminated = if bytes.len() > max { Errno::NAMETOOLONG } else { Errno::INVAL };
        let string = CStr::from_bytes_until_nul(&bytes).map_err(|_| unterminated)?;
        self.take(string.count_bytes() + 1)?;
        Ok(string.to_owned())
    }

    pub fn name(&mut self) -> Result<Name> {
        Name::new(&self.string(NAME_MAX)?)
    }
}
