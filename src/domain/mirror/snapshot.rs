//! The content of a compaction's row: the whole surviving conversation.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};

use crate::domain::surface::surviving;
use crate::dsh::event::{Body, Event, Message, ToolResult};

#[derive(Debug, Serialize)]
pub struct HistoryTurn {
    role: &'static str,
    parts: Vec<Value>,
}

pub fn history(messages: &[Event]) -> Vec<HistoryTurn> {
    let mut history: Vec<HistoryTurn> = Vec::new();
    let mut call_names = HashMap::new();
    for body in surviving(messages) {
        let (role, parts) = match body {
            Body::UserMessage(user) => ("user", parts(&user.message, &mut call_names)),
            Body::AssistantMessage(reply) => ("model", parts(&reply.message, &mut call_names)),
            Body::ToolResult(result) => ("user", vec![response(result, &call_names)]),
            Body::Instruction(message) if message.role == "developer" => {
                ("user", message.content.iter().map(recorded).collect())
            }
            _ => continue,
        };
        match history.last_mut() {
            _ if parts.is_empty() => {}
            Some(last) if last.role == role => last.parts.extend(parts),
            _ => history.push(HistoryTurn { role, parts }),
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
