//! Takes secrets out of what is exported, and then cuts it to size. The order matters: half a key
//! would not be recognised.

use std::borrow::Cow;

use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::Config;

const REDACTED: &str = "[REDACTED]";
/// A shorter token could be an ordinary word.
const MIN_TOKEN_BYTES: usize = 16;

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
    /// Finds those fields in JSON that is cut short, or inside other text.
    fields_in_text: Option<Regex>,
}

impl Masker {
    pub fn new(config: &Config) -> Result<Self, regex::Error> {
        let tokens =
            config.auth.tokens.iter().map(|token| &token.token).chain(config.otlp.headers.values());
        let tokens = tokens.filter(|token| token.expose().len() >= MIN_TOKEN_BYTES);
        let known = tokens.chain([&config.langfuse.secret_key, &config.langfuse.public_key]);
        let mut patterns = vec!["[ps]k-lf-[A-Za-z0-9_-]+".to_owned()];
        patterns.extend(
            known.filter(|secret| !secret.is_empty()).map(|secret| regex::escape(secret.expose())),
        );
        let fields = &config.traces.redact_fields;
        let names = fields.iter().map(|field| regex::escape(field)).collect::<Vec<_>>().join("|");
        let in_text = format!(r#"(?i)("(?:{names})"\s*:\s*)(?:"(?:[^"\\]|\\.)*"?|[-\w.+]+)"#);
        Ok(Self {
            captures_content: config.traces.capture_content,
            max_bytes: config.traces.max_payload_bytes,
            secrets: Regex::new(&patterns.join("|"))?,
            fields: fields.iter().map(|field| field.to_lowercase()).collect(),
            fields_in_text: (!fields.is_empty()).then(|| Regex::new(&in_text)).transpose()?,
        })
    }

    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let Some(fields_in_text) = &self.fields_in_text else {
            return self.secrets.replace_all(text, REDACTED);
        };
        if text.trim_start().starts_with(['{', '['])
            && let Ok(held) = serde_json::from_str::<Value>(text)
        {
            let masked = self.value(held.clone());
            return if masked == held { text.into() } else { masked.to_string().into() };
        }
        let masked = fields_in_text.replace_all(text, format!("$1\"{REDACTED}\""));
        self.secrets.replace_all(&masked, REDACTED).into_owned().into()
    }

    pub fn value(&self, value: Value) -> Value {
        let member = |(key, value): (String, Value)| {
            let value = if self.fields.contains(&key.to_lowercase()) {
                REDACTED.into()
            } else {
                self.value(value)
            };
            (self.secrets.replace_all(&key, REDACTED).into_owned(), value)
        };
        match value {
            Value::String(text) => self.text(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.value(item)).collect(),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn masker() -> Masker {
        let mut config = Config::default();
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
