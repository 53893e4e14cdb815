//! Spoils JSON in ways that mostly keep its shape, so that a case gets past the first check.

use fastrand::Rng;
use serde_json::{Value, json};

/// As JSON text, since a `Value` cannot hold some of them.
const NUMBERS: &str = "0 1 -1 2 255 4294967295 4294967296 9007199254740991 9223372036854775807 \
    -9223372036854775808 18446744073709551615 253401999999999 0.5 -0.0 1e308 1e999";
const TEXTS: &str = r#""" "\u0020" "\u0000" "\ud83d" "\ude00\ud83d" "é😀İ" "\\" "\"" "%ff%" "../.."
    "-1" "18446744073709551616" "relay:" "relay::" "dsh-session:" "sk-lf-é" "{\"password\":\"é" "[1]"
    "9999-12-30T22:00:00.999999999Z" "-009999-01-02T01:59:59Z" "[^a]\n\n[^a]:>|a|\n|-|\n<b""#;
const OTHERS: &str = r#"null true false [] {} [null] [[]] [{}] {"":null}"#;
/// Marks a string that stands for JSON text.
const RAW: &str = "raw-json:";

pub fn pick<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    &items[rng.usize(..items.len())]
}

/// The text of `value` after a few changes, some of them with parts of `donor`.
pub fn spoil(rng: &mut Rng, value: &Value, donor: &Value) -> String {
    let (mut value, mut raws) = (value.clone(), Vec::new());
    for _ in 0..=rng.u8(..3) {
        let place = any_place(rng, &value);
        let graft = donor.pointer(&any_place(rng, donor)).unwrap();
        change(rng, value.pointer_mut(&place).unwrap(), graft, &mut raws);
    }
    let fill =
        |text: String, (at, raw): (usize, &String)| text.replace(&format!("\"{RAW}{at}\""), raw);
    let text = raws.iter().enumerate().fold(value.to_string(), fill);
    if rng.u8(..12) == 0 { spoil_text(rng, &text) } else { text }
}

pub fn spoil_text(rng: &mut Rng, text: &str) -> String {
    let mut bytes = text.as_bytes().to_vec();
    let at = rng.usize(..=bytes.len());
    match rng.u8(..4) {
        0 => bytes.truncate(at),
        1 => bytes.insert(at, *pick(rng, b"\"\\/%:&=,[]{}-0e \0\xff")),
        2 => _ = bytes.drain(at..bytes.len().min(at + rng.usize(1..9))),
        _ => _ = bytes.splice(at..at, text.bytes().skip(rng.usize(..=at)).take(20)),
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

fn change(rng: &mut Rng, part: &mut Value, graft: &Value, raws: &mut Vec<String>) {
    let mut raw = |text: String| {
        raws.push(text);
        Value::from(format!("{RAW}{}", raws.len() - 1))
    };
    let any =
        |rng: &mut Rng, list: &str| pick(rng, &Vec::from_iter(list.split_whitespace())).to_string();
    match (rng.u8(..10), part) {
        (0, part) => *part = graft.clone(),
        (1, part) => *part = raw(any(rng, &[OTHERS, OTHERS, NUMBERS, TEXTS].join(" "))),
        (2, part) if rng.bool() => {
            let depth = *pick(rng, &[1, 27, 58, 120, 126, 2000]);
            *part = raw("[".repeat(depth) + &"]".repeat(depth));
        }
        (_, part @ Value::Number(_)) => *part = raw(any(rng, NUMBERS)),
        (3, Value::String(text)) => *text += &"é".repeat(*pick(rng, &[1, 50, 128, 600])),
        (4, Value::String(text)) => *text = spoil_text(rng, text),
        (_, part @ Value::String(_)) => *part = raw(any(rng, TEXTS)),
        (_, Value::Bool(flag)) => *flag = !*flag,
        (..6, Value::Array(items)) if !items.is_empty() => {
            _ = items.remove(rng.usize(..items.len()))
        }
        (_, Value::Array(items)) => items.push(items.first().unwrap_or(graft).clone()),
        (..7, Value::Object(members)) => members.retain(|_, _| rng.u8(..4) > 0),
        (_, Value::Object(members)) => {
            members.extend(graft.as_object().cloned().unwrap_or_default())
        }
        (_, part) => *part = json!([graft]),
    }
}

/// The JSON pointer of any part of `value`, each as likely as another.
fn any_place(rng: &mut Rng, value: &Value) -> String {
    let (mut places, mut next) = (vec![(String::new(), value)], 0);
    while let Some((place, part)) = places.get(next).cloned() {
        let items = part.as_array().into_iter().flatten().enumerate();
        places.extend(items.map(|(at, item)| (format!("{place}/{at}"), item)));
        for (key, member) in part.as_object().into_iter().flatten() {
            places.push((format!("{place}/{}", key.replace('~', "~0").replace('/', "~1")), member));
        }
        next += 1;
    }
    places.swap_remove(rng.usize(..next)).0
}
