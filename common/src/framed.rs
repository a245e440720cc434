//! The messages to and from the plug-in host: a map as msgpack, with its length in front.

use std::io::{self, ErrorKind, Read, Write};

use crate::{Map, msgpack};

const MAX_MESSAGE: usize = 64 << 20;

pub fn send(mut stream: impl Write, message: &Map) -> io::Result<()> {
    let packed = msgpack::encode_map(message);
    let length = (packed.len() as u32).to_be_bytes();
    stream.write_all(&[&length[..], &packed].concat())
}

/// Reads one message, or returns `None` if the other end has closed.
pub fn receive(mut stream: impl Read) -> io::Result<Option<Map>> {
    let mut length = [0; 4];
    match stream.read_exact(&mut length) {
        Err(error)
            if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) =>
        {
            return Ok(None);
        }
        read => read.map_err(|error| because("it does not answer", &error))?,
    }

    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_MESSAGE {
        return Err(io::Error::other(format!(
            "its answer is larger than {} MiB",
            MAX_MESSAGE >> 20
        )));
    }
    let mut packed = vec![0; length];
    stream.read_exact(&mut packed).map_err(|error| because("its answer broke off", &error))?;
    msgpack::decode_map(&packed).map(Some).map_err(io::Error::other)
}

fn because(what: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}"))
}
