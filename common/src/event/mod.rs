//! Events, and their frames on Salt's event bus.

use bytes::{Buf, Bytes, BytesMut};
use jiff::Timestamp;

use crate::msgpack::{self, PackedMap};
use crate::{Map, Series};

mod trim;

/// The most that one event from a local writer may take.
pub const MAX_FRAME: usize = 64 << 20;
const TAG_END: &[u8] = b"\n\n";
/// A frame is the msgpack of `{"head": {}, "body": BODY}`.
const FRAME_START: &[u8] = b"\x82\xa4head\x80\xa4body";
/// The size of the length that precedes a frame.
const PREFIX_LEN: usize = 4;
/// What Salt's own tools expect in place of a value that was too large.
pub const TRIMMED: &str = "VALUE_TRIMMED";

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub tag: String,
    pub data: Map,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("an event of more than {MAX_FRAME} bytes")]
    TooLarge,
    #[error("not an event frame")]
    Malformed,
}

impl Event {
    pub fn new(tag: impl Into<String>, data: Map) -> Self {
        Self { tag: tag.into(), data }
    }

    /// Stamps the event and packs it as a frame's body, trimming its largest values if it must.
    pub fn pack(self, series: Series, max_size: usize) -> Bytes {
        pack(&self.tag, PackedMap::from(&self.data), series, max_size)
    }

    pub fn tag_of(body: &[u8]) -> Option<&str> {
        let end = body.windows(TAG_END.len()).position(|window| window == TAG_END)?;
        str::from_utf8(&body[..end]).ok()
    }

    /// Returns the data of a packed event, still packed.
    #[doc(hidden)]
    pub fn data_of(body: &[u8]) -> Option<&[u8]> {
        body.get(Self::tag_of(body)?.len() + TAG_END.len()..)
    }

    pub fn unpack(body: &[u8]) -> Option<Self> {
        let data = msgpack::decode_map(Self::data_of(body)?).ok()?;
        Some(Self::new(Self::tag_of(body)?, data))
    }
}

/// Does as [`Event::pack`], for data that is packed already.
pub fn pack(tag: &str, mut data: PackedMap, series: Series, max_size: usize) -> Bytes {
    let zone = if series == Series::V3008 { "+00:00" } else { "" };
    let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%S.%6f");
    data.set("_stamp", format!("{now}{zone}"));
    trim::trim(&mut data, max_size);
    data.encode_after(&[tag.as_bytes(), TAG_END].concat()).into()
}

/// Frames a body with its length in front, as writers and 3006 readers have it.
pub fn frame(body: &[u8]) -> Bytes {
    let mut start = FRAME_START.to_vec();
    let _ = rmp::encode::write_bin_len(&mut start, body.len() as u32);
    let length = (start.len() + body.len()) as u32;
    [&length.to_be_bytes()[..], &start, body].concat().into()
}

/// Returns the part of a [`frame`] that a reader of `series` expects.
pub fn frame_for_reader(frame: &Bytes, series: Series) -> Bytes {
    match series {
        Series::V3006 => frame.clone(),
        Series::V3008 => frame.slice(PREFIX_LEN..),
    }
}

/// Takes one whole frame of either kind off `buffer`, and returns its body.
pub fn take_body(buffer: &mut BytesMut) -> Result<Option<Bytes>, FrameError> {
    // A frame with no prefix begins as a small map does. No prefix begins so, because it would
    // declare over 2 GiB.
    let (start, len) = match buffer.first_chunk::<PREFIX_LEN>() {
        None => return Ok(None),
        Some([0x80..=0x8f, ..]) => match msgpack::measure(buffer) {
            Ok(len) => (0, len),
            Err(msgpack::Error::Truncated) => (0, buffer.len() + 1),
            Err(_) => return Err(FrameError::Malformed),
        },
        Some(prefix) => (PREFIX_LEN, u32::from_be_bytes(*prefix) as usize),
    };
    if len > MAX_FRAME {
        return Err(FrameError::TooLarge);
    }
    if buffer.len() < start + len {
        return Ok(None);
    }
    buffer.advance(start);
    let frame = buffer.split_to(len).freeze();
    let body = msgpack::peek(&frame, &["body"]).ok_or(FrameError::Malformed)?;
    Ok(Some(frame.slice_ref(body)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::map;

    #[test]
    fn both_framings_are_read_byte_by_byte() {
        for series in [Series::V3006, Series::V3008] {
            let body = Event::new("a/b", map! { "n" => 1 }).pack(series, 1024);
            let mut buffer = BytesMut::new();
            let mut bodies = Vec::new();
            for byte in frame_for_reader(&frame(&body), series).repeat(2) {
                buffer.extend([byte]);
                bodies.extend(take_body(&mut buffer).unwrap());
            }
            assert_eq!(bodies, [body.clone(), body]);
        }
    }

    #[test]
    fn only_the_large_value_is_trimmed() {
        let data =
            map! { "id" => "web", "return" => map! { "big" => "x".repeat(9000), "small" => 1 } };
        let event = Event::unpack(&Event::new("t", data).pack(Series::V3008, 4096)).unwrap();
        assert_eq!(event.data.field("return"), &map! { "big" => TRIMMED, "small" => 1 }.into());
    }

    #[test]
    fn a_huge_declared_frame_is_refused_at_once() {
        assert_eq!(
            take_body(&mut BytesMut::from(&b"\x7f\xff\xff\xff"[..])),
            Err(FrameError::TooLarge)
        );
    }
}
