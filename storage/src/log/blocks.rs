//! Writing whole blocks, from memory that is aligned as direct I/O needs.

use std::io::{self, Write};

use bytes::Bytes;
use crc_fast::Digest;

use super::{
    files::{File, Via},
    layout::BLOCK,
};

/// Zeroed memory that starts at a multiple of a block.
pub struct Aligned {
    bytes: Vec<u8>,
    start: usize,
}

impl Aligned {
    pub fn new(length: usize) -> Self {
        let mut bytes = vec![0; length + BLOCK as usize];
        let start = bytes.as_ptr().addr().wrapping_neg() % BLOCK as usize;
        bytes.truncate(start + length);
        Self { bytes, start }
    }

    /// A larger frame passes through this in several writes.
    pub fn for_writing() -> Self {
        Self::new(2 << 20)
    }

    pub fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }

    pub fn into_bytes(self) -> Bytes {
        Bytes::from(self.bytes).slice(self.start..)
    }
}

/// Writes bytes of any length to consecutive blocks of a file, and sums them.
pub struct BlockWriter<'a> {
    file: &'a dyn File,
    via: Via,
    buffer: &'a mut [u8],
    /// Where in the file the buffer's first byte goes.
    offset: u64,
    filled: usize,
    digest: Digest,
}

impl<'a> BlockWriter<'a> {
    pub fn new(file: &'a dyn File, via: Via, buffer: &'a mut Aligned, offset: u64, digest: Digest) -> Self {
        Self { file, via, buffer: buffer.as_mut(), offset, filled: 0, digest }
    }

    /// Where in the file the next byte goes.
    pub fn position(&self) -> u64 {
        self.offset + self.filled as u64
    }

    /// Adds the checksum of all that it was given, and zeros up to `end`, which is a multiple of a block.
    pub fn finish(mut self, end: u64) -> io::Result<()> {
        let mut digest = self.digest;
        digest.update(&self.buffer[..self.filled]);
        self.write_all(&(digest.finalize() as u32).to_be_bytes())?;
        while self.position() < end {
            self.write_all(&[0; BLOCK as usize][(self.position() % BLOCK) as usize..])?;
        }
        self.file.write(self.offset, &self.buffer[..self.filled], self.via)
    }
}

impl Write for BlockWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.filled == self.buffer.len() {
            self.file.write(self.offset, self.buffer, self.via)?;
            self.digest.update(self.buffer);
            (self.offset, self.filled) = (self.position(), 0);
        }
        let taken = (&mut self.buffer[self.filled..]).write(bytes)?;
        self.filled += taken;
        Ok(taken)
    }

    /// Only [`finish`](Self::finish) can write a last part of a block.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
