//! Values as JSON.

use crate::{Map, Value, python};

impl Value {
    /// Returns the nearest JSON. Keys become text, and so does whatever JSON has no form for.
    pub fn to_json(&self) -> serde_json::Value {
        use serde_json::{Number, Value as Json};
        let number =
            |number: Option<Number>| number.map_or_else(|| python::str(self).into(), Json::Number);
        match self {
            Self::Nil => Json::Null,
            Self::Bool(flag) => Json::Bool(*flag),
            Self::Int(int) => number(Number::from_i128(*int)),
            Self::Float(float) => number(Number::from_f64(*float)),
            Self::Text(text) => text.as_str().into(),
            Self::Bytes(bytes) => String::from_utf8_lossy(bytes).into(),
            Self::Ext(_, bytes) => String::from_utf8_lossy(bytes).into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(map) => map.to_json(),
        }
    }

    pub fn from_json(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::Nil,
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(number) => {
                number.as_i128().map_or_else(|| number.as_f64().into(), Self::Int)
            }
            Json::String(text) => text.into(),
            Json::Array(items) => items.iter().map(Self::from_json).collect(),
            Json::Object(map) => Self::Map(
                map.iter().map(|(key, value)| (key.into(), Self::from_json(value))).collect(),
            ),
        }
    }
}

impl Map {
    pub fn to_json(&self) -> serde_json::Value {
        self.iter().map(|(key, value)| (python::str(key), value.to_json())).collect()
    }
}
