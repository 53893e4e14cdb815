//! JSON from outside: limits on it, and repairs to it.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// Well under serde_json's 128, so that what is accepted can be stored inside a task and read back.
pub const MAX_DEPTH: usize = 64;
/// A parsed value takes some 70 bytes however short its text, so size alone does not bound memory.
pub const MAX_VALUES: usize = 1_000_000;

/// MariaDB refuses JSON of 32 levels, and a row adds a few to those of its event.
const STORABLE_DEPTH: usize = 28;

#[derive(Debug, thiserror::Error)]
pub enum ShapeError {
    #[error("the body is not JSON: {0}")]
    Syntax(serde_json::Error),
    #[error("{0}")]
    OverLimit(serde_json::Error),
}

/// Walks `text` without building anything, and refuses what is too deep or has too many values.
pub fn check_shape(text: &str) -> Result<(), ShapeError> {
    check_depth(text, MAX_DEPTH)
}

fn check_depth(text: &str, max_depth: usize) -> Result<(), ShapeError> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let walk = Walk { depth: 0, max_depth, values: &Cell::new(0) };
    walk.deserialize(&mut parser).and_then(|()| parser.end()).map_err(|error| {
        if error.is_data() { ShapeError::OverLimit(error) } else { ShapeError::Syntax(error) }
    })
}

/// Whether `text` has more than [`MAX_VALUES`] keys and values, going by its punctuation alone. For
/// JSON that may be too deep for [`check_shape`], or hold numbers that it refuses.
pub fn has_too_many_values(text: &str) -> bool {
    has_more_values(text, MAX_VALUES)
}

pub fn has_more_values(text: &str, limit: usize) -> bool {
    if text.len() <= limit {
        return false;
    }
    let mut values = ValueCounter::default();
    values.add(text.as_bytes());
    values.count >= limit
}

/// Counts the keys and values inside JSON that comes in pieces, by its punctuation.
#[derive(Default)]
pub struct ValueCounter {
    pub count: usize,
    in_string: bool,
    is_escaped: bool,
}

impl ValueCounter {
    pub fn add(&mut self, mut piece: &[u8]) {
        while let Some((byte, rest)) = piece.split_first() {
            match byte {
                _ if std::mem::take(&mut self.is_escaped) => {}
                b'"' => self.in_string = !self.in_string,
                b'\\' => self.is_escaped = true,
                b'[' | b'{' | b',' | b':' if !self.in_string => self.count += 1,
                _ => {}
            }
            piece = match self.in_string && !self.is_escaped {
                true => &rest[memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len())..],
                false => rest,
            };
        }
    }
}

/// Replaces each escaped half of a surrogate pair that stands alone with U+FFFD. JavaScript writes
/// them when it cuts a string inside a character, and no Rust string can hold one.
pub fn mend_surrogates(text: &str) -> Cow<'_, str> {
    static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
        let pair = r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}";
        Regex::new(&format!(r"(?i)\\\\|{pair}|(\\ud[89a-f][0-9a-f]{{2}})"))
            .expect("a valid pattern")
    });
    if !text.contains("\\ud") && !text.contains("\\uD") {
        return Cow::Borrowed(text);
    }
    ESCAPES.replace_all(text, |found: &Captures| match found.get(1) {
        Some(_) => "\\ufffd".to_owned(),
        None => found[0].to_owned(),
    })
}

/// Parses any valid JSON into a value that every database takes. NUL becomes U+FFFD, and what lies
/// deeper than [`STORABLE_DEPTH`] becomes a string that holds its JSON.
pub fn parse_storable(text: &str) -> Value {
    let value = serde_json::from_str(text).unwrap_or_else(|_| parse_shallow(text, STORABLE_DEPTH));
    make_storable(value, STORABLE_DEPTH)
}

/// The text of [`parse_storable`]'s value, which is nearly always `text` itself.
pub fn storable_text(text: &str) -> Cow<'_, str> {
    match !text.contains("\\u0000") && check_depth(text, STORABLE_DEPTH).is_ok() {
        true => Cow::Borrowed(text),
        false => parse_storable(text).to_string().into(),
    }
}

/// For what serde_json refuses as a whole: more than 128 levels, or a number beyond a double.
fn parse_shallow(text: &str, depth: usize) -> Value {
    let inner = |json: &RawValue| parse_shallow(json.get(), depth - 1);
    let parsed = match text.as_bytes().first() {
        Some(b'[' | b'{') if depth == 0 => return text.into(),
        Some(b'[') => {
            serde_json::from_str(text).map(|items: Vec<_>| items.into_iter().map(inner).collect())
        }
        Some(b'{') => serde_json::from_str(text).map(|members: BTreeMap<String, _>| {
            members.into_iter().map(|(key, json)| (key, inner(json))).collect()
        }),
        _ => serde_json::from_str(text),
    };
    parsed.unwrap_or_else(|_| text.into())
}

fn make_storable(value: Value, depth: usize) -> Value {
    let clean =
        |text: String| if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text };
    match value {
        Value::String(text) => clean(text).into(),
        Value::Array(_) | Value::Object(_) if depth == 0 => value.to_string().into(),
        Value::Array(items) => {
            items.into_iter().map(|item| make_storable(item, depth - 1)).collect()
        }
        Value::Object(members) => members
            .into_iter()
            .map(|(key, item)| (clean(key), make_storable(item, depth - 1)))
            .collect(),
        other => other,
    }
}

/// The field that a parse error is in, if any, and the problem. The line and column are left out,
/// since they count from the start of a part of the body.
pub fn describe(error: &serde_path_to_error::Error<serde_json::Error>) -> (Option<String>, String) {
    let problem = error.inner().to_string();
    let problem = problem.rsplit_once(" at line ").map_or(&*problem, |split| split.0);
    (
        Some(error.path().to_string()).filter(|path| path != "."),
        crate::text::excerpt(problem, 300).into(),
    )
}

#[derive(Clone, Copy)]
struct Walk<'a> {
    depth: usize,
    max_depth: usize,
    values: &'a Cell<usize>,
}

impl Walk<'_> {
    fn inside<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == self.max_depth {
            return Err(E::custom(format!(
                "the JSON is nested deeper than {} levels",
                self.max_depth
            )));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.values.replace(self.values.get() + 1) == MAX_VALUES {
            let limit = format!("the JSON has more than {MAX_VALUES} keys and values");
            return Err(de::Error::custom(limit));
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let inside = self.inside()?;
        while items.next_element_seed(inside)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let inside = self.inside()?;
        while members.next_entry_seed(inside, inside)?.is_some() {}
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }
}

/// Roughly that of its text.
pub fn size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len() + 3,
        Value::Array(items) => items.iter().map(size).sum::<usize>() + 3,
        Value::Object(members) => size_of_object(members),
        _ => 8,
    }
}

pub fn size_of_object(members: &serde_json::Map<String, Value>) -> usize {
    members.iter().map(|(key, value)| key.len() + 3 + size(value)).sum::<usize>() + 3
}

/// At any depth, without the keys.
pub fn strings_in(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(strings_in).collect(),
        Value::Object(members) => members.values().flat_map(strings_in).collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lone_surrogates_are_replaced() {
        let mended =
            mend_surrogates(r#"["\ud83d", "\ud83d\ude00", "\uDE00x", "\\ud83d", "\\\ud83d"]"#);
        let strings: Vec<String> = serde_json::from_str(&mended).unwrap();
        assert_eq!(strings, ["\u{fffd}", "😀", "\u{fffd}x", "\\ud83d", "\\\u{fffd}"]);
    }

    #[test]
    fn punctuation_in_strings_is_not_counted_wherever_the_text_is_cut() {
        let text = br#"{"a,\":[":["\\",",{"]}"#;
        for cut in 0..text.len() {
            let mut values = ValueCounter::default();
            [&text[..cut], &text[cut..]].into_iter().for_each(|piece| values.add(piece));
            assert_eq!(values.count, 4);
        }
    }

    #[test]
    fn the_limits_are_exact() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(check_shape(&nested(MAX_DEPTH)).is_ok());
        assert!(matches!(check_shape(&nested(MAX_DEPTH + 1)), Err(ShapeError::OverLimit(_))));
        let zeros = |count: usize| format!("[{}0]", "0,".repeat(count - 1));
        assert!(check_shape(&zeros(MAX_VALUES - 1)).is_ok());
        assert!(matches!(check_shape(&zeros(MAX_VALUES)), Err(ShapeError::OverLimit(_))));
        assert!(!has_too_many_values(&zeros(MAX_VALUES - 1)));
        assert!(has_too_many_values(&zeros(MAX_VALUES)));
        assert!(matches!(check_shape("{} x"), Err(ShapeError::Syntax(_))));
    }
}
