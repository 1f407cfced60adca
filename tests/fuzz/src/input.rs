//! A fuzzer's bytes, as steps and numbers.

/// Steps are separated and not counted, so a mutation of one leaves the others as they were.
const SEPARATOR: [u8; 2] = [0xa5, 0x5b];

/// Numbers are little-endian. Past the end, all are zero.
#[derive(Clone, Copy)]
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn take(&mut self, len: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(len.min(self.0.len()));
        self.0 = rest;
        taken
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut array, bytes) = ([0; N], self.take(N));
        array[..bytes.len()].copy_from_slice(bytes);
        array
    }

    pub fn u8(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    pub fn u16(&mut self) -> u16 {
        u16::from_le_bytes(self.array())
    }

    pub fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.array())
    }

    pub fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.array())
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.u8()) % choices.len()]
    }

    /// Takes all up to the next separator.
    pub fn step(&mut self) -> Self {
        let len = self.0.windows(2).position(|pair| pair == SEPARATOR).unwrap_or(self.0.len());
        let step = Self(self.take(len));
        self.take(SEPARATOR.len());
        step
    }

    pub fn steps(mut self) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || (!self.0.is_empty()).then(|| self.step()))
    }
}

pub fn join(steps: &[Vec<u8>]) -> Vec<u8> {
    steps.join(&SEPARATOR[..])
}

/// Concatenates numbers, strings and wire structs.
macro_rules! bytes {
    ($($part:expr),* $(,)?) => {{
        use zerocopy::IntoBytes as _;
        [$($part.as_bytes()),*].concat()
    }};
}
pub(crate) use bytes;
