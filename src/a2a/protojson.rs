//! The spellings that a ProtoJSON reader must accept beyond what serde does by itself.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// `null` means "unset".
pub fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// An integer may be quoted, or written as `3.0`.
pub fn integer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i64>, D::Error> {
    let number = match Value::deserialize(deserializer)? {
        Value::Null => return Ok(None),
        Value::Number(number) => number.as_f64(),
        Value::String(text) => text.parse().ok(),
        _ => None,
    };
    let whole = number.filter(|number| number.fract() == 0.0);
    whole.map(|number| Some(number as i64)).ok_or_else(|| Error::custom("expected a whole number"))
}

/// An enum is a name or a number. `names` is in the order of the numbers.
pub fn enum_number<'de, D: Deserializer<'de>>(
    deserializer: D,
    names: &[&str],
) -> Result<usize, D::Error> {
    let number = match Value::deserialize(deserializer)? {
        Value::Null => Some(0),
        Value::String(name) => names.iter().position(|known| *known == name),
        other => other.as_u64().and_then(|number| usize::try_from(number).ok()),
    };
    number
        .filter(|number| *number < names.len())
        .ok_or_else(|| Error::custom(format!("expected one of {}", names[1..].join(", "))))
}

/// Bytes as base64: written in the standard alphabet, read in either, padded or not, and with the
/// line breaks that `base64` puts in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Base64(pub Bytes);

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl Base64 {
    pub fn decode(text: &str) -> Result<Self, base64::DecodeError> {
        const ANY_PADDING: GeneralPurpose = GeneralPurpose::new(
            &base64::alphabet::STANDARD,
            GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
        );
        // The usual spelling needs no copy.
        let decoded = ANY_PADDING.decode(text).or_else(|_| {
            let mut text = text.as_bytes().to_vec();
            text.retain_mut(|byte| {
                match byte {
                    b'-' => *byte = b'+',
                    b'_' => *byte = b'/',
                    _ => {}
                }
                !matches!(byte, b'\r' | b'\n')
            });
            ANY_PADDING.decode(text)
        });
        decoded.map(|bytes| Self(bytes.into()))
    }
}
