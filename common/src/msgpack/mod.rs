//! msgpack as Salt uses it, with limits that hold for hostile input.

mod packed;

use indexmap::IndexMap;
use rmp::Marker;
use rmp::encode::{self, ByteBuf};

use crate::{Map, Value};
pub use packed::PackedMap;
pub(crate) use packed::{Leaf, leaves};

pub const MAX_DEPTH: usize = 200;
/// The most values in one message. One byte of input can cost 32 in memory, so a limit on bytes
/// alone is too weak.
pub const MAX_VALUES: usize = 2_000_000;
/// A declared length proves nothing, so a larger map grows as its entries arrive.
const TRUSTED_LENGTH: usize = 64;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the msgpack ends too early")]
    Truncated,
    #[error("not msgpack")]
    Malformed,
    #[error("msgpack nested deeper than {MAX_DEPTH} levels")]
    TooDeep,
    #[error("msgpack with more than {MAX_VALUES} values")]
    TooManyValues,
}

pub fn decode(input: &[u8]) -> Result<Value, Error> {
    let mut reader = Reader::new(input);
    let value = reader.value(0)?;
    if reader.rest.is_empty() { Ok(value) } else { Err(Error::Malformed) }
}

pub fn decode_map(input: &[u8]) -> Result<Map, Error> {
    decode(input)?.into_map().ok_or(Error::Malformed)
}

/// Returns how many bytes the value at the start of `input` takes.
pub fn measure(input: &[u8]) -> Result<usize, Error> {
    let mut reader = Reader::new(input);
    reader.skip()?;
    Ok(input.len() - reader.rest.len())
}

/// Follows `path` through nested maps to a string, without building any value. The input may be cut
/// off after that string.
pub fn peek<'a>(input: &'a [u8], path: &[&str]) -> Option<&'a [u8]> {
    let mut reader = Reader::new(input);
    if !reader.descend(path).ok()? {
        return None;
    }
    if let Token::Raw(found) = reader.token().ok()? { Some(found) } else { None }
}

/// Returns whether `input` begins a map that has this key. The input may be cut off after the key.
pub fn has_key(input: &[u8], key: &str) -> bool {
    Reader::new(input).descend(&[key]) == Ok(true)
}

/// Decodes the value at `path`, or returns nil if there is none. If that value is a map, the text
/// keys for which `is_wanted` is false are left out, and their values are never built.
pub fn decode_part(
    input: &[u8],
    path: &[&str],
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Value, Error> {
    let mut reader = Reader::new(input);
    if !reader.descend(path)? {
        return Ok(Value::Nil);
    }
    let start = reader.rest;
    let Token::Map(len) = reader.token()? else { return Reader::new(start).value(path.len()) };
    let depth = path.len() + 1;
    let mut part = Map::new();
    for _ in 0..len {
        let key = reader.key(depth)?;
        if key.as_str().is_none_or(&is_wanted) {
            part.insert(key, reader.value(depth)?);
        } else {
            reader.skip()?;
        }
    }
    Ok(part.into())
}

pub fn encode(value: &Value) -> Vec<u8> {
    let mut out = ByteBuf::new();
    write(&mut out, value);
    out.into_vec()
}

pub fn encode_map(map: &Map) -> Vec<u8> {
    let mut out = ByteBuf::new();
    write_map(&mut out, map);
    out.into_vec()
}

/// Encodes a map whose values are these maps, without copying them.
pub fn encode_maps(entries: &[(&str, &Map)]) -> Vec<u8> {
    let mut out = ByteBuf::new();
    let _ = encode::write_map_len(&mut out, entries.len() as u32);
    for (key, map) in entries {
        let _ = encode::write_str(&mut out, key);
        write_map(&mut out, map);
    }
    out.into_vec()
}

/// Encodes a list of these texts, without copying them first.
pub fn encode_texts(texts: &[&str]) -> Vec<u8> {
    let mut out = ByteBuf::with_capacity(texts.iter().map(|text| text.len() + 2).sum());
    let _ = encode::write_array_len(&mut out, texts.len() as u32);
    for text in texts {
        let _ = encode::write_str(&mut out, text);
    }
    out.into_vec()
}

fn write(out: &mut ByteBuf, value: &Value) {
    // A `ByteBuf` cannot fail, and no input is long enough to overflow a length.
    match value {
        Value::Nil => _ = encode::write_nil(out),
        Value::Bool(flag) => _ = encode::write_bool(out, *flag),
        Value::Int(number) => write_int(out, *number),
        Value::Float(number) => _ = encode::write_f64(out, *number),
        Value::Text(text) => _ = encode::write_str(out, text),
        Value::Bytes(bytes) => _ = encode::write_bin(out, bytes),
        Value::Ext(kind, bytes) => {
            let _ = encode::write_ext_meta(out, bytes.len() as u32, *kind);
            out.as_mut_vec().extend_from_slice(bytes);
        }
        Value::List(items) => {
            let _ = encode::write_array_len(out, items.len() as u32);
            for item in items {
                write(out, item);
            }
        }
        Value::Map(map) => write_map(out, map),
    }
}

/// As in Salt, a number that does not fit in 64 bits is written as its digits.
fn write_int(out: &mut ByteBuf, number: i128) {
    if let Ok(unsigned) = u64::try_from(number) {
        let _ = encode::write_uint(out, unsigned);
    } else if let Ok(signed) = i64::try_from(number) {
        let _ = encode::write_sint(out, signed);
    } else {
        let _ = encode::write_str(out, &number.to_string());
    }
}

fn write_map(out: &mut ByteBuf, map: &Map) {
    let _ = encode::write_map_len(out, map.len() as u32);
    for (key, value) in map.iter() {
        write(out, key);
        write(out, value);
    }
}

enum Token<'a> {
    Scalar(Value),
    /// A `str` or a `bin`. They are read alike, because Salt sends ciphertext as `str`.
    Raw(&'a [u8]),
    Ext(i8, &'a [u8]),
    List(usize),
    Map(usize),
}

struct Reader<'a> {
    rest: &'a [u8],
    values_left: usize,
}

impl<'a> Reader<'a> {
    fn new(input: &'a [u8]) -> Self {
        Self { rest: input, values_left: MAX_VALUES }
    }

    fn value(&mut self, depth: usize) -> Result<Value, Error> {
        if depth > MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        Ok(match self.token()? {
            Token::Scalar(value) => value,
            Token::Raw(raw) => Value::from_raw(raw),
            Token::Ext(kind, bytes) => Value::Ext(kind, bytes.into()),
            Token::List(len) => {
                Value::List((0..len).map(|_| self.value(depth + 1)).collect::<Result<_, _>>()?)
            }
            Token::Map(len) => {
                let mut entries = IndexMap::with_capacity(len.min(TRUSTED_LENGTH));
                for _ in 0..len {
                    entries.insert(self.key(depth + 1)?, self.value(depth + 1)?);
                }
                Map::of(entries).into()
            }
        })
    }

    /// Python cannot read a collection as a key, so one would break whoever we relay it to.
    fn key(&mut self, depth: usize) -> Result<Value, Error> {
        match self.value(depth)? {
            Value::List(_) | Value::Map(_) => Err(Error::Malformed),
            key => Ok(key),
        }
    }

    /// Moves to the value at `path` through nested maps, and returns whether there is one.
    fn descend(&mut self, path: &[&str]) -> Result<bool, Error> {
        for wanted in path {
            if !self.find_entry(wanted)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn find_entry(&mut self, wanted: &str) -> Result<bool, Error> {
        let Token::Map(len) = self.token()? else { return Ok(false) };
        for _ in 0..len {
            let Token::Raw(key) = self.token()? else { return Ok(false) };
            if key == wanted.as_bytes() {
                return Ok(true);
            }
            self.skip()?;
        }
        Ok(false)
    }

    fn skip(&mut self) -> Result<(), Error> {
        let mut pending = 1usize;
        while pending > 0 {
            let children = match self.token()? {
                Token::List(len) => len,
                Token::Map(len) => len.saturating_mul(2),
                _ => 0,
            };
            pending = (pending - 1).saturating_add(children);
        }
        Ok(())
    }

    fn token(&mut self) -> Result<Token<'a>, Error> {
        self.values_left = self.values_left.checked_sub(1).ok_or(Error::TooManyValues)?;
        let int = |number: i128| Token::Scalar(Value::Int(number));
        Ok(match Marker::from_u8(self.array::<1>()?[0]) {
            Marker::Null => Token::Scalar(Value::Nil),
            Marker::True => Token::Scalar(true.into()),
            Marker::False => Token::Scalar(false.into()),
            Marker::FixPos(number) => int(number.into()),
            Marker::FixNeg(number) => int(number.into()),
            Marker::U8 => int(u8::from_be_bytes(self.array()?).into()),
            Marker::U16 => int(u16::from_be_bytes(self.array()?).into()),
            Marker::U32 => int(u32::from_be_bytes(self.array()?).into()),
            Marker::U64 => int(u64::from_be_bytes(self.array()?).into()),
            Marker::I8 => int(i8::from_be_bytes(self.array()?).into()),
            Marker::I16 => int(i16::from_be_bytes(self.array()?).into()),
            Marker::I32 => int(i32::from_be_bytes(self.array()?).into()),
            Marker::I64 => int(i64::from_be_bytes(self.array()?).into()),
            Marker::F32 => Token::Scalar(f64::from(f32::from_be_bytes(self.array()?)).into()),
            Marker::F64 => Token::Scalar(f64::from_be_bytes(self.array()?).into()),
            Marker::FixStr(len) => Token::Raw(self.take(len.into())?),
            Marker::Str8 | Marker::Bin8 => self.raw(1)?,
            Marker::Str16 | Marker::Bin16 => self.raw(2)?,
            Marker::Str32 | Marker::Bin32 => self.raw(4)?,
            Marker::FixArray(len) => Token::List(len.into()),
            Marker::Array16 => Token::List(self.length(2)?),
            Marker::Array32 => Token::List(self.length(4)?),
            Marker::FixMap(len) => Token::Map(len.into()),
            Marker::Map16 => Token::Map(self.length(2)?),
            Marker::Map32 => Token::Map(self.length(4)?),
            Marker::FixExt1 => self.ext(1)?,
            Marker::FixExt2 => self.ext(2)?,
            Marker::FixExt4 => self.ext(4)?,
            Marker::FixExt8 => self.ext(8)?,
            Marker::FixExt16 => self.ext(16)?,
            Marker::Ext8 => self.length(1).and_then(|len| self.ext(len))?,
            Marker::Ext16 => self.length(2).and_then(|len| self.ext(len))?,
            Marker::Ext32 => self.length(4).and_then(|len| self.ext(len))?,
            Marker::Reserved => return Err(Error::Malformed),
        })
    }

    fn raw(&mut self, width: usize) -> Result<Token<'a>, Error> {
        self.length(width).and_then(|len| self.take(len)).map(Token::Raw)
    }

    fn ext(&mut self, len: usize) -> Result<Token<'a>, Error> {
        Ok(Token::Ext(i8::from_be_bytes(self.array()?), self.take(len)?))
    }

    fn length(&mut self, width: usize) -> Result<usize, Error> {
        Ok(self.take(width)?.iter().fold(0, |len, byte| len << 8 | usize::from(*byte)))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        self.take(N)?.try_into().map_err(|_| Error::Truncated)
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8], Error> {
        self.rest.split_off(..len).ok_or(Error::Truncated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::map;

    #[test]
    fn values_and_their_order_survive() {
        let map = map! {
            "z" => u64::MAX, 7 => i64::MIN, "a" => vec![Value::Nil, 1.5.into(), "é".into()],
            "bytes" => vec![0xff_u8, 0], "ext" => Value::Ext(78, b"20260101T00:00:00.0"[..].into()),
        };
        let decoded = decode_map(&encode_map(&map)).unwrap();
        assert!(decoded.iter().eq(map.iter()));
        assert_eq!(encode_texts(&["a", "é"]), encode(&Value::from_iter(["a", "é"])));
        assert_eq!(encode_maps(&[("of", &map)]), encode_map(&map! { "of" => map }));
    }

    #[test]
    fn a_str_that_is_not_utf8_is_bytes() {
        assert_eq!(decode(b"\xa2\xff\xfe"), Ok(Value::Bytes(vec![0xff, 0xfe])));
    }

    #[test]
    fn a_huge_integer_travels_as_digits() {
        assert_eq!(decode(&encode(&Value::Int(1 << 70))), Ok("1180591620717411303424".into()));
    }

    #[test]
    fn hostile_input_is_refused() {
        assert_eq!(decode(&[0x91; 100_000]), Err(Error::TooDeep));
        assert_eq!(decode(b"\xdd\xff\xff\xff\xff"), Err(Error::Truncated));
        assert_eq!(decode(b"\x81\x90\xc0"), Err(Error::Malformed));
        let flood = [&b"\xdd\xff\xff\xff\xff"[..], &vec![0xc0; MAX_VALUES]].concat();
        assert_eq!(decode(&flood), Err(Error::TooManyValues));
        assert_eq!(measure(&flood), Err(Error::TooManyValues));
    }

    #[test]
    fn peek_reads_a_prefix() {
        let packed = encode_map(
            &map! { "x" => map! { 1 => 2 }, "load" => map! { "cmd" => "go", "more" => "text" } },
        );
        assert_eq!(peek(&packed[..packed.len() - 3], &["load", "cmd"]), Some(&b"go"[..]));
        assert_eq!(peek(&packed, &["cmd"]), None);
        assert!(has_key(&packed[..12], "load") && !has_key(&packed, "cmd"));
    }

    #[test]
    fn a_part_has_the_wanted_keys_and_those_that_are_not_text() {
        let grains = map! { "os" => "Debian", 7 => "seven", "disks" => map! { "sda" => 1 } };
        let packed = encode_map(&map! { "pillar" => 1, "grains" => grains });
        let part = |path: &[&str]| decode_part(&packed, path, |key| key == "os").unwrap();
        assert_eq!(part(&["grains"]), map! { "os" => "Debian", 7 => "seven" }.into());
        assert_eq!(part(&["pillar"]), 1.into());
        assert_eq!(part(&["mine"]), Value::Nil);
    }
}
