//! The content of a compaction's row: the whole surviving conversation.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};

use crate::domain::journal::fact::{Fact, Message, ToolResult};
use crate::domain::journal::surface::surviving;
use crate::dsh::event::RawEvent;

#[derive(Debug, Serialize)]
pub struct Speech {
    role: &'static str,
    parts: Vec<Value>,
}

pub fn history(messages: &[RawEvent]) -> Vec<Speech> {
    let mut history: Vec<Speech> = Vec::new();
    let mut call_names = HashMap::new();
    for fact in surviving(messages) {
        let (role, parts) = match &fact {
            Fact::User(message, _) => ("user", parts(message, &mut call_names)),
            Fact::Assistant(reply) => ("model", parts(&reply.message, &mut call_names)),
            Fact::ToolResult(result) => ("user", vec![response(result, &call_names)]),
            Fact::Instruction(message) if message.role == "developer" => {
                ("user", message.content.iter().map(recorded).collect())
            }
            _ => continue,
        };
        match history.last_mut() {
            _ if parts.is_empty() => {}
            Some(last) if last.role == role => last.parts.extend(parts),
            _ => history.push(Speech { role, parts }),
        }
    }
    history
}

fn parts(message: &Message, call_names: &mut HashMap<String, Value>) -> Vec<Value> {
    let part = |(index, block): (usize, &Value)| match block["type"].as_str() {
        Some("text") => json!({ "text": block["text"] }),
        Some("reasoning") => match message.signature(index) {
            Some(signature) => {
                json!({ "text": block["text"], "thought": true, "thoughtSignature": signature })
            }
            None => json!({ "text": block["text"], "thought": true }),
        },
        Some("tool-call") => {
            match serde_json::from_str(block["arguments"].as_str().unwrap_or_default()) {
                Ok(Value::Object(args)) => {
                    call_names.insert(
                        block["id"].as_str().unwrap_or_default().to_owned(),
                        block["name"].clone(),
                    );
                    json!({ "functionCall": { "id": block["id"], "name": block["name"], "args": args } })
                }
                _ => recorded(block),
            }
        }
        _ => recorded(block),
    };
    message.content.iter().enumerate().map(part).collect()
}

fn response(result: &ToolResult, call_names: &HashMap<String, Value>) -> Value {
    let Some(name) = call_names.get(&result.call_id) else { return recorded(&result.to_block()) };
    let response = json!({ "output": result.content, "isError": result.is_error.unwrap_or(false) });
    json!({ "functionResponse": { "id": result.call_id, "name": name, "response": response } })
}

/// For what has no part of its own.
fn recorded(block: &Value) -> Value {
    json!({ "text": format!("[Recorded DSH {} data]\n{block}", block["type"].as_str().unwrap_or("unknown")) })
}
