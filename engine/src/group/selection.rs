//! The messages that are chosen for one answer. Their bodies are read later, off the engine's thread.

use std::{collections::BTreeMap, sync::Arc};

use popq_protocol::limits::MAX_BATCH_WEIGHT;

use crate::rows::{
    OffsetRange,
    chunks::{Chunk, ChunkId},
};

/// Messages that lie far apart each need a whole chunk read. One answer may need this much.
const MAX_CHUNK_BYTES: usize = 32 << 20;

#[derive(Debug, Default)]
pub struct Selection {
    pieces: Vec<Piece>,
    chunks: Vec<Arc<Chunk>>,
    chunk_numbers: BTreeMap<ChunkId, usize>,
    chunk_bytes: usize,
    weight: usize,
    count: u32,
}

/// Messages that are neighbours both in the answer and in a chunk.
#[derive(Debug)]
pub struct Piece {
    /// The chunk's place among the selection's [chunks](Selection::chunks).
    pub chunk: usize,
    pub range: OffsetRange,
    /// The index of the first message, in its checkpoint or on its page.
    pub index: u16,
}

impl Selection {
    /// Adds as many of the range's messages as fit an answer, and says how many. The first always does.
    pub fn add(&mut self, chunk: &Arc<Chunk>, range: OffsetRange, index: u16) -> u32 {
        let known = self.chunk_numbers.get(&chunk.id).copied();
        if known.is_none() && self.chunk_bytes + chunk.bodies_bytes() > MAX_CHUNK_BYTES {
            return 0;
        }
        let fitting = range.offsets().take_while(|&offset| {
            self.weight += chunk.weight(offset);
            self.weight <= MAX_BATCH_WEIGHT
        });
        let count = fitting.count() as u32;
        if count > 0 {
            let chunk = known.unwrap_or_else(|| {
                self.chunk_bytes += chunk.bodies_bytes();
                self.chunk_numbers.insert(chunk.id, self.chunks.len());
                self.chunks.push(chunk.clone());
                self.chunks.len() - 1
            });
            match self.pieces.last_mut() {
                Some(last)
                    if last.chunk == chunk
                        && last.range.is_continued_by(&range)
                        && u32::from(last.index) + last.range.count == u32::from(index) =>
                {
                    last.range.count += count;
                }
                _ => self.pieces.push(Piece { chunk, range: range.first(count), index }),
            }
            self.count += count;
        }
        count
    }

    /// Counts bytes that the answer holds beside its messages.
    pub fn add_weight(&mut self, bytes: usize) {
        self.weight += bytes;
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    pub fn chunks(&self) -> &[Arc<Chunk>] {
        &self.chunks
    }

    /// The size of the bodies that must be read.
    pub fn chunk_bytes(&self) -> usize {
        self.chunk_bytes
    }

    /// An upper bound on the length of the answer's frame.
    pub fn weight(&self) -> usize {
        self.weight.min(MAX_BATCH_WEIGHT)
    }
}
