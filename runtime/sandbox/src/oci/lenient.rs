//! Reading JSON as Go does, because that is what configurations have been tried against: a field's
//! name matches in any case, and `null` is the same as leaving it out.
//!
//! Without the first, `"readOnly": true` would be an unknown field, and the root writable.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};
use serde_json::{Error, Value};

pub struct Lenient(pub Value);

impl<'de> IntoDeserializer<'de, Error> for Lenient {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Lenient {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_struct("", &[], visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0 {
            Value::Object(entries) => {
                let spell = |key: String| {
                    fields
                        .iter()
                        .find(|field| field.eq_ignore_ascii_case(&key))
                        .map_or(key, |field| field.to_string())
                };
                // Collected first, so that of two spellings the later counts.
                let entries = entries.into_iter().filter(|(_, value)| !value.is_null());
                let entries: serde_json::Map<_, _> =
                    entries.map(|(key, value)| (spell(key), value)).collect();
                visitor.visit_map(MapDeserializer::new(
                    entries.into_iter().map(|(key, value)| (key, Self(value))),
                ))
            }
            Value::Array(items) if fields.is_empty() => {
                visitor.visit_seq(SeqDeserializer::new(items.into_iter().map(Self)))
            }
            scalar if fields.is_empty() => scalar.deserialize_any(visitor),
            not_an_object => not_an_object.deserialize_map(visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
