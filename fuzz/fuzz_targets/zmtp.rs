//! However the bytes are cut up, the same messages come out.

#![no_main]

use bytes::BytesMut;
use saltern_common::zmtp::{self, Decoder, SocketType};

fn decode(own_type: SocketType, bytes: &[u8], piece_size: usize) -> Vec<String> {
    let mut decoder = Decoder::new(own_type);
    let mut buffer = BytesMut::new();
    let mut seen = Vec::new();
    for piece in bytes.chunks(piece_size) {
        buffer.extend_from_slice(piece);
        loop {
            match decoder.decode(&mut buffer) {
                Ok(Some(incoming)) => seen.push(format!("{incoming:?}")),
                Ok(None) => break,
                Err(_) => return seen,
            }
        }
    }
    seen
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for (own, peer) in [(SocketType::Router, SocketType::Req), (SocketType::Pub, SocketType::Sub)] {
        for bytes in [input, &[&zmtp::handshake(peer), input].concat()] {
            assert_eq!(decode(own, bytes, usize::MAX), decode(own, bytes, 3));
        }
    }
});
