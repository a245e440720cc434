//! Works on msgpack without building its values, which take ten times as much memory.

use std::ops::Range;

use bytes::Bytes;
use indexmap::IndexMap;
use rmp::Marker;
use rmp::encode::{self, ByteBuf};

use super::{Error, MAX_DEPTH, Reader, Token, decode, write};
use crate::{Map, Value};

/// A map whose values stay packed. Each is within the limits of [`decode`], and reads in Python as
/// it would after [`decode`] and [`encode`](super::encode).
#[derive(Clone, Default)]
pub struct PackedMap(IndexMap<Value, Bytes>);

/// A text, a list or binary data, somewhere inside nested maps.
pub(crate) enum Leaf<'a> {
    Raw(&'a [u8]),
    /// A list of this length.
    List(usize),
    Ext,
}

impl PackedMap {
    pub fn read(input: &Bytes) -> Result<Self, Error> {
        let mut reader = Reader::new(input);
        let Token::Map(len) = reader.token()? else { return Err(Error::Malformed) };
        let mut entries = IndexMap::new();
        for _ in 0..len {
            let key = reader.key(1)?;
            let start = reader.rest;
            let is_regular = reader.check(1)?;
            let packed = &start[..start.len() - reader.rest.len()];
            let value = if is_regular { input.slice_ref(packed) } else { pack(&decode(packed)?) };
            entries.insert(key, value);
        }
        if reader.rest.is_empty() { Ok(Self(entries)) } else { Err(Error::Malformed) }
    }

    /// Returns the entry `key`, or nil if there is none.
    pub fn field(&self, key: &str) -> Value {
        self.0.get(key).map(|packed| unpack(packed)).unwrap_or_default()
    }

    /// Returns the entry `key`, if it is a map.
    pub fn inner(&self, key: &str) -> Option<Self> {
        Self::read(self.0.get(key)?).ok()
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// Returns each key, with its packed value.
    pub fn iter(&self) -> impl Iterator<Item = (&Value, &Bytes)> {
        self.0.iter()
    }

    pub(crate) fn entries_mut(&mut self) -> &mut IndexMap<Value, Bytes> {
        &mut self.0
    }

    pub fn set(&mut self, key: impl Into<Value>, value: impl Into<Value>) {
        self.0.insert(key.into(), pack(&value.into()));
    }

    /// Removes and returns the entry `key`, or nil if there is none. The rest keep their order.
    pub fn take(&mut self, key: &str) -> Value {
        self.0.shift_remove(key).map(|packed| unpack(&packed)).unwrap_or_default()
    }

    /// Returns a map that has only these keys, and shares their values with this one.
    pub fn pick(&self, keys: &[&str]) -> Self {
        let entry = |key: &&str| Some((Value::from(*key), self.0.get(*key)?.clone()));
        Self(keys.iter().filter_map(entry).collect())
    }

    /// Returns a map whose only entry is this one.
    pub fn nested_under(&self, key: &str) -> Self {
        Self(IndexMap::from([(key.into(), self.encode().into())]))
    }

    pub fn unpack(&self) -> Map {
        self.iter().map(|(key, packed)| (key.clone(), unpack(packed))).collect()
    }

    pub fn encode(&self) -> Vec<u8> {
        self.encode_after(&[])
    }

    /// Returns `prefix`, followed by this map.
    pub(crate) fn encode_after(&self, prefix: &[u8]) -> Vec<u8> {
        let mut out = ByteBuf::with_capacity(prefix.len() + self.size());
        out.as_mut_vec().extend_from_slice(prefix);
        let _ = encode::write_map_len(&mut out, self.0.len() as u32);
        for (key, packed) in &self.0 {
            write(&mut out, key);
            out.as_mut_vec().extend_from_slice(packed);
        }
        out.into_vec()
    }

    /// Returns how many bytes [`encode`](Self::encode) gives.
    pub(crate) fn size(&self) -> usize {
        let mut keys = ByteBuf::new();
        let _ = encode::write_map_len(&mut keys, self.0.len() as u32);
        for key in self.0.keys() {
            write(&mut keys, key);
        }
        keys.as_slice().len() + self.0.values().map(Bytes::len).sum::<usize>()
    }
}

impl From<&Map> for PackedMap {
    fn from(map: &Map) -> Self {
        Self(map.iter().map(|(key, value)| (key.clone(), pack(value))).collect())
    }
}

fn pack(value: &Value) -> Bytes {
    super::encode(value).into()
}

/// What was read has been checked. Only a value that was set may be beyond the limits.
fn unpack(packed: &[u8]) -> Value {
    decode(packed).unwrap_or_default()
}

/// Calls `visit` with the place of each leaf in a value of a [`PackedMap`].
pub(crate) fn leaves(packed: &[u8], mut visit: impl FnMut(Range<usize>, Leaf<'_>)) {
    let mut reader = Reader { rest: packed, values_left: usize::MAX };
    let _ = reader.visit_leaves(packed.len(), &mut visit);
}

impl Reader<'_> {
    /// Passes over a value, and fails wherever [`Reader::value`] would. Returns whether all its
    /// text is marked as text, and all its binary data as binary.
    fn check(&mut self, depth: usize) -> Result<bool, Error> {
        if depth > MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        let marker = self.next_marker();
        let mut is_regular = true;
        match self.token()? {
            Token::Scalar(_) | Token::Ext(..) => {}
            Token::Raw(raw) => {
                let is_binary = matches!(marker, Marker::Bin8 | Marker::Bin16 | Marker::Bin32);
                is_regular = is_binary != (raw.is_ascii() || str::from_utf8(raw).is_ok());
            }
            Token::List(len) => {
                for _ in 0..len {
                    is_regular &= self.check(depth + 1)?;
                }
            }
            Token::Map(len) => {
                for _ in 0..len {
                    if is_collection(self.next_marker()) {
                        return Err(Error::Malformed);
                    }
                    is_regular &= self.check(depth + 1)?;
                    is_regular &= self.check(depth + 1)?;
                }
            }
        }
        Ok(is_regular)
    }

    /// `total` is the length of the whole input, from whose start the places are counted.
    fn visit_leaves(
        &mut self,
        total: usize,
        visit: &mut impl FnMut(Range<usize>, Leaf<'_>),
    ) -> Result<(), Error> {
        let start = total - self.rest.len();
        let leaf = match self.token()? {
            Token::Scalar(_) => return Ok(()),
            Token::Map(len) => {
                for _ in 0..len {
                    self.skip()?;
                    self.visit_leaves(total, visit)?;
                }
                return Ok(());
            }
            Token::List(len) => {
                for _ in 0..len {
                    self.skip()?;
                }
                Leaf::List(len)
            }
            Token::Raw(raw) => Leaf::Raw(raw),
            Token::Ext(..) => Leaf::Ext,
        };
        visit(start..total - self.rest.len(), leaf);
        Ok(())
    }

    fn next_marker(&self) -> Marker {
        self.rest.first().map_or(Marker::Reserved, |byte| Marker::from_u8(*byte))
    }
}

fn is_collection(marker: Marker) -> bool {
    use Marker::{Array16, Array32, FixArray, FixMap, Map16, Map32};
    matches!(marker, FixArray(_) | Array16 | Array32 | FixMap(_) | Map16 | Map32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::map;
    use crate::msgpack::{decode_map, encode_map};

    #[test]
    fn a_value_is_shared_with_the_input_and_written_back_unchanged() {
        let map = map! { "id" => "web", "return" => map! { "é" => Value::from_iter([1, 2]) } };
        let input = Bytes::from(encode_map(&map));
        let packed = PackedMap::read(&input).unwrap();

        assert!(packed.iter().all(|(_, value)| input.as_ptr_range().contains(&value.as_ptr())));
        assert_eq!((packed.encode(), packed.size()), (input.to_vec(), input.len()));
        assert_eq!(packed.unpack(), map);
    }

    #[test]
    fn whatever_one_byte_is_changed_to_the_result_is_that_of_decoding() {
        let inner = map! { "text" => "é", "bytes" => vec![0xff_u8], "list" => vec![Value::Nil] };
        let original = encode_map(&map! { "a" => inner, 7 => 1.5 });
        for (at, byte) in (0..original.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
            let mut input = original.clone();
            input[at] = byte;
            let packed = PackedMap::read(&input.clone().into()).ok();
            assert_eq!(packed.as_ref().map(PackedMap::unpack), decode_map(&input).ok());
        }
    }

    #[test]
    fn text_and_binary_data_are_marked_as_what_they_are() {
        let input = Bytes::from_static(b"\x82\xa1a\x91\xa1\xff\xa1b\xc4\x01x");
        let packed = PackedMap::read(&input).unwrap();
        assert_eq!(packed.encode(), b"\x82\xa1a\x91\xc4\x01\xff\xa1b\xa1x");
    }

    #[test]
    fn deep_nesting_is_refused() {
        let input = [&b"\x81\xa1a"[..], &[0x91; 100_000]].concat();
        assert_eq!(PackedMap::read(&input.into()).err(), Some(Error::TooDeep));
    }
}
