//! Sends a large message as several ZeroMQ messages.
//!
//! zmq.rs keeps each connection's buffers at the size of its largest message so far. With returns
//! of megabytes, that would be most of the master's memory, and of each worker's.

use bytes::Bytes;

/// A piece of this size is followed by another. Any shorter one is the last.
const PIECE_BYTES: usize = 256 << 10;

pub fn pieces(message: Bytes) -> impl Iterator<Item = Bytes> {
    let starts = (0..=message.len()).step_by(PIECE_BYTES);
    starts.map(move |start| message.slice(start..message.len().min(start + PIECE_BYTES)))
}

/// Puts the [`pieces`] from one sender together again.
#[derive(Default)]
pub struct Assembler {
    so_far: Vec<u8>,
}

impl Assembler {
    /// Returns the message, if this piece completes one.
    pub fn add(&mut self, piece: Bytes) -> Option<Bytes> {
        let is_last = piece.len() < PIECE_BYTES;
        if is_last && self.so_far.is_empty() {
            return Some(piece);
        }
        self.so_far.extend_from_slice(&piece);
        is_last.then(|| std::mem::take(&mut self.so_far).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_of_any_size_arrive_whole_and_apart() {
        let sizes = [0, 1, PIECE_BYTES - 1, PIECE_BYTES, PIECE_BYTES + 1, 3 * PIECE_BYTES, 7];
        let sent = sizes.map(|size| (0..size).map(|index| (index % 251) as u8).collect::<Bytes>());
        let on_the_wire: Vec<_> = sent.iter().cloned().flat_map(pieces).collect();
        assert!(on_the_wire.iter().all(|piece| piece.len() <= PIECE_BYTES));

        let mut assembler = Assembler::default();
        assert!(on_the_wire.into_iter().filter_map(|piece| assembler.add(piece)).eq(sent));
    }
}
