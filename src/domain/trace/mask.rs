//! Takes secrets out of what is exported, and then cuts it to size. The order matters: half a key
//! would not be recognised.

use std::borrow::Cow;

use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Reloadable, TOKEN_PREFIX};

const REDACTED: &str = "[REDACTED]";
/// A shorter token could be an ordinary word.
const MIN_TOKEN_BYTES: usize = 16;
/// JSON inside more strings than this is masked as text, which bounds the recursion.
const PARSED_LEVELS: u8 = 3;

/// An input or an output, ready to be sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Payload {
    pub text: String,
    pub truncated: bool,
}

pub struct Masker {
    pub captures_content: bool,
    max_bytes: usize,
    secrets: Regex,
    /// In lower case.
    fields: Vec<String>,
    /// Finds those fields' keys in JSON that is cut short, escaped, or inside other text.
    fields_in_text: Option<Regex>,
}

impl Masker {
    pub fn new(config: &Reloadable) -> Result<Self, regex::Error> {
        let headers = config.otlp.headers.values().map(|value| value.expose());
        // In `Bearer TOKEN` the token is a secret by itself.
        let credentials =
            headers.clone().filter_map(|value| Some(value.trim().split_once(' ')?.1.trim()));
        let tokens = config.auth.tokens.iter().map(|token| token.token.expose()).chain([config
            .auth
            .oidc
            .client_secret
            .expose()]);
        let tokens =
            tokens.chain(headers).chain(credentials).filter(|token| token.len() >= MIN_TOKEN_BYTES);
        let known = tokens
            .chain([config.langfuse.secret_key.expose(), config.langfuse.public_key.expose()]);
        let mut patterns: Vec<_> =
            known.filter(|secret| !secret.is_empty()).map(regex::escape).collect();
        // The first that matches wins, and one secret may begin with another.
        patterns.sort_by_key(|pattern| std::cmp::Reverse(pattern.len()));
        patterns.push("[ps]k-lf-[A-Za-z0-9_-]+".to_owned());
        // The settings may have only the hash of such a token.
        patterns.push(format!("{TOKEN_PREFIX}[0-9a-f]{{64}}"));
        let fields = &config.traces.redact_fields;
        let names = fields.iter().map(|field| regex::escape(field)).collect::<Vec<_>>().join("|");
        let space = r"(?:\s|\\+[nrt])*";
        let in_text = format!(r#"(?i)"(?:{names})(\\*"){space}:{space}"#);
        Ok(Self {
            captures_content: config.traces.capture_content,
            max_bytes: config.traces.max_payload_bytes,
            secrets: Regex::new(&patterns.join("|"))?,
            fields: fields.iter().map(|field| field.to_lowercase()).collect(),
            fields_in_text: (!fields.is_empty()).then(|| Regex::new(&in_text)).transpose()?,
        })
    }

    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.text_within(text, PARSED_LEVELS)
    }

    pub fn value(&self, value: Value) -> Value {
        self.value_within(value, PARSED_LEVELS)
    }

    fn text_within<'a>(&self, text: &'a str, levels: u8) -> Cow<'a, str> {
        let Some(keys) = &self.fields_in_text else {
            return self.secrets.replace_all(text, REDACTED);
        };
        // Text that parses to nothing secret is still searched: a repeated key hides its first value.
        let masked = self.held_json(text, levels).unwrap_or_else(|| redact_values(text, keys));
        self.secrets.replace_all(&masked, REDACTED).into_owned().into()
    }

    /// The masked JSON, if `text` is JSON and that changes it.
    fn held_json(&self, text: &str, levels: u8) -> Option<String> {
        if levels == 0 || !text.trim_start().starts_with(['{', '[']) {
            return None;
        }
        let held: Value = serde_json::from_str(text).ok()?;
        let masked = self.value_within(held.clone(), levels - 1);
        (masked != held).then(|| masked.to_string())
    }

    fn value_within(&self, value: Value, levels: u8) -> Value {
        let inner = |value| self.value_within(value, levels);
        let member = |(key, value): (String, Value)| {
            let value = if self.fields.contains(&key.to_lowercase()) {
                REDACTED.into()
            } else {
                inner(value)
            };
            (self.secrets.replace_all(&key, REDACTED).into_owned(), value)
        };
        match value {
            Value::String(text) => self.text_within(&text, levels).into(),
            Value::Array(items) => items.into_iter().map(inner).collect(),
            Value::Object(members) => members.into_iter().map(member).collect(),
            other => other,
        }
    }

    /// Text of the conversation, masked, if that may be exported at all.
    pub fn content(&self, text: &str) -> Option<String> {
        (self.captures_content && !text.is_empty()).then(|| self.text(text).into_owned())
    }

    pub fn payload(&self, value: Value) -> Option<Payload> {
        (self.captures_content && !value.is_null()).then(|| self.cut(self.value(value)))
    }

    /// A string goes as it is, and anything else as JSON.
    pub fn cut(&self, value: Value) -> Payload {
        let json = value.to_string();
        if json.len() <= self.max_bytes {
            return Payload {
                text: if let Value::String(text) = value { text } else { json },
                truncated: false,
            };
        }
        let preview = |text: &str| json!({ "truncated": true, "preview": text }).to_string();
        let mut length = preview("").len();
        // Quoting JSON adds one byte to each quote and backslash, and changes nothing else in it.
        let overflows = |c: char| {
            length += c.len_utf8() + usize::from(c == '"' || c == '\\');
            length > self.max_bytes
        };
        Payload { text: preview(&json[..json.find(overflows).unwrap_or(0)]), truncated: true }
    }
}

/// Replaces the value after each match of `keys`, whose first group is the quote as it is escaped there.
fn redact_values(text: &str, keys: &Regex) -> String {
    let (mut masked, mut rest) = (String::new(), text);
    while let Some(key) = keys.captures(rest) {
        let (before, value) = rest.split_at(key.get_match().end());
        let length = value_length(value);
        masked.push_str(before);
        if length > 0 {
            masked.extend([&key[1], REDACTED, &key[1]]);
        }
        rest = &value[length..];
    }
    masked + rest
}

/// The length of the JSON value that `text` starts with. One that does not end takes all of it.
fn value_length(text: &str) -> usize {
    if !text.trim_start_matches('\\').starts_with(['"', '{', '[']) {
        return text
            .find(|c: char| !c.is_alphanumeric() && !"-_.+".contains(c))
            .unwrap_or(text.len());
    }
    // `opened` is the number of backslashes before the quote that opened the current string.
    let (mut depth, mut backslashes, mut opened) = (0_usize, 0, None);
    for (at, byte) in text.bytes().enumerate() {
        match (byte, opened) {
            (b'\\', _) => {
                backslashes += 1;
                continue;
            }
            (b'"', None) => opened = Some(backslashes),
            // Each round of escaping doubles the string's own backslashes, which come in pairs.
            (b'"', Some(count)) if backslashes % (2 * (count + 1)) == count => opened = None,
            (b'{' | b'[', None) => depth += 1,
            (b'}' | b']', None) => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth == 0 && opened.is_none() {
            return at + 1;
        }
        backslashes = 0;
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masker() -> Masker {
        let mut config = Reloadable::default();
        config.traces.redact_fields = vec!["Password".into()];
        config.traces.max_payload_bytes = 100;
        Masker::new(&config).unwrap()
    }

    #[test]
    fn fields_are_found_at_any_depth_and_inside_strings() {
        let value = json!({
            "sk-lf-1": [{"PASSWORD": {"a": 1}}],
            "arguments": r#"{"x": "{\"password\": [7]}"}"#,
            "cut": r#"so {"password": "hun"#,
            "plain": r#"{"kept":  1.0}"#,
        });
        let masked = masker().value(value);
        let expected = json!({
            "[REDACTED]": [{"PASSWORD": "[REDACTED]"}],
            "arguments": r#"{"x":"{\"password\":\"[REDACTED]\"}"}"#,
            "cut": r#"so {"password": "[REDACTED]""#,
            "plain": r#"{"kept":  1.0}"#,
        });
        assert_eq!((&masked, &masker().value(masked.clone())), (&expected, &expected));
    }

    #[test]
    fn a_whole_value_is_taken_out_of_other_text_however_it_is_escaped() {
        let values =
            [json!({"a": ["}", "é\"]"], "b": "x"}), json!(["x", {}]), json!("x\"y\\"), json!(-1.5)];
        for value in values {
            let mut texts = [value, REDACTED.into()]
                .map(|value| json!({"password": value, "kept": 1}).to_string());
            for _ in 0..5 {
                let [plain, expected] =
                    texts.each_ref().map(|text| format!("so {text}\n{text} end"));
                assert_eq!(
                    (masker().text(&plain), masker().text(&expected)),
                    ((&expected).into(), (&expected).into())
                );
                texts = texts.map(|text| json!(text).to_string());
            }
        }
        assert_eq!(masker().text(r#"{"password": {"a": ["cut"#), r#"{"password": "[REDACTED]""#);
    }

    #[test]
    fn a_token_of_the_relays_is_known_by_its_form() {
        assert_eq!(masker().text(&format!("use dshr_{}.", "0f".repeat(32))), "use [REDACTED].");
    }

    #[test]
    fn a_repeated_key_hides_nothing() {
        assert_eq!(
            masker().text(r#"{"a":"sk-lf-1","a":{"password":[1]},"a":1}"#),
            r#"{"a":"[REDACTED]","a":{"password":"[REDACTED]"},"a":1}"#
        );
    }

    #[test]
    fn a_headers_token_is_known_without_its_scheme() {
        let mut config = Reloadable::default();
        config.otlp.headers =
            serde_json::from_value(json!({"authorization": "Bearer 0123456789abcdef"})).unwrap();
        assert_eq!(Masker::new(&config).unwrap().text("is 0123456789abcdef"), "is [REDACTED]");
    }

    #[test]
    fn a_secret_that_begins_with_another_is_taken_out_whole() {
        let mut config = Reloadable::default();
        let headers = json!({"a": "0123456789abcdef", "b": "0123456789abcdef-more"});
        config.otlp.headers = serde_json::from_value(headers).unwrap();
        assert_eq!(Masker::new(&config).unwrap().text("0123456789abcdef-more"), "[REDACTED]");
    }

    #[test]
    fn json_inside_many_strings_does_not_overflow_the_stack() {
        let wrap = |text: String, _| {
            let escaped = text.replace('\\', r"\u005c").replace('"', r"\u0022");
            format!("{}\"{escaped}\"{}", "[".repeat(120), "]".repeat(120))
        };
        let text = (0..100).fold("sk-lf-1".to_owned(), wrap);
        assert!(!masker().text(&text).contains("sk-lf"));
    }

    #[test]
    fn a_cut_comes_after_masking_and_stays_within_the_cap() {
        for padding in 0..80 {
            let text = "é\"".repeat(padding) + "sk-lf-secret" + &" ".repeat(200);
            let payload = masker().payload(text.into()).unwrap();
            assert!(payload.truncated && (98..=100).contains(&payload.text.len()), "{payload:?}");
            assert!(
                !payload.text.contains("sk-")
                    && serde_json::from_str::<Value>(&payload.text).is_ok()
            );
        }
    }
}
