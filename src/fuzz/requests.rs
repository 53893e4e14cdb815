//! Cases for what callers send: A2A in its four forms, chats, and gateway calls.

use fastrand::Rng;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage};
use serde_json::{Value, json};

use super::conversation::{Session, incoming};
use super::mutate::{pick, spoil, spoil_text};
use crate::a2a::jsonrpc::Request;
use crate::a2a::protobuf::{DESCRIPTORS, Rpc};
use crate::a2a::rest::Route;
use crate::a2a::{A2aError, Binding, Cursor, Operation, Responder, Version};
use crate::config::Style;
use crate::domain::chat::Resumption;
use crate::domain::context::Namespace;
use crate::domain::task::prompt::session_references;
use crate::domain::task::reply;
use crate::dsh::request::Request as DshRequest;
use crate::http::chat::request::ChatRequest;
use crate::json::strings_in;
use crate::services::gateway::{Call, Envelope};

fn lines(fields: &[&str]) -> Vec<u8> {
    fields.join("\n").into()
}

/// The first lines, and all the rest.
fn fields<const N: usize>(input: &[u8]) -> [String; N] {
    let mut fields = input.splitn(N, |byte| *byte == b'\n');
    std::array::from_fn(|_| String::from_utf8_lossy(fields.next().unwrap_or_default()).into())
}

fn push_config() -> Value {
    let authentication = json!({"scheme": "Bearer", "schemes": ["Bearer"], "credentials": "k"});
    json!({"id": "p", "taskId": "t", "url": "http://127.0.0.1/a", "token": "t", "authentication": authentication})
}

fn send(rng: &mut Rng, version: Version) -> Value {
    let answers = json!([{"id": "colour", "selected": ["red"], "custom": "x"}]);
    let data = json!({"requestId": "r", "outcome": "rejected", "answers": answers});
    let (role, mut parts) = match version {
        Version::V1 => (
            "ROLE_USER",
            vec![
                json!({"text": "red, blue dsh-session:InMi", "metadata": {"a": 1}}),
                json!({"data": data}),
                json!({"raw": "aGk=", "filename": "a.txt", "mediaType": "text/plain"}),
                json!({"url": "http://127.0.0.1/a.png"}),
            ],
        ),
        Version::V03 => (
            "user",
            vec![
                json!({"kind": "text", "text": "allow"}),
                json!({"kind": "data", "data": data}),
                json!({"kind": "file", "file": {"bytes": "aGk=", "name": "a", "mimeType": "text/plain"}}),
                json!({"kind": "file", "file": {"uri": "http://127.0.0.1/a.png"}}),
            ],
        ),
    };
    parts.retain(|_| rng.bool());
    let message = json!({"messageId": "m", "contextId": "c", "role": role, "parts": parts, "metadata": {"a": [1]}, "extensions": ["e"]});
    let configuration = json!({
        "historyLength": 3, "returnImmediately": true, "blocking": false,
        "taskPushNotificationConfig": push_config(), "pushNotificationConfig": push_config(),
    });
    json!({"message": message, "configuration": configuration, "tenant": "x"})
}

pub fn any_json_rpc(rng: &mut Rng) -> Vec<u8> {
    let version = *pick(rng, &[Version::V1, Version::V03]);
    let task = json!({"id": "t", "taskId": "t", "historyLength": "2", "pushNotificationConfigId": "p", "pageSize": 1});
    let list = json!({"status": "TASK_STATE_WORKING", "pageSize": 5, "pageToken": "MTp0", "statusTimestampAfter": "2026-01-02T03:04:05Z"});
    let config = json!({"taskId": "t", "url": "http://127.0.0.1/a", "pushNotificationConfig": push_config()});
    let calls = [
        ("SendMessage", "message/send", send(rng, version)),
        ("SendStreamingMessage", "message/stream", send(rng, version)),
        ("GetTask", "tasks/get", task.clone()),
        ("ListTasks", "tasks/cancel", list),
        ("CreateTaskPushNotificationConfig", "tasks/pushNotificationConfig/set", config),
        ("ListTaskPushNotificationConfigs", "tasks/pushNotificationConfig/delete", task),
    ];
    let (new, old, params) = pick(rng, &calls);
    let method = if version == Version::V1 { new } else { old };
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    lines(&[if version == Version::V1 { "1.0" } else { "0.3" }, &spoil(rng, &call, &calls[0].2)])
}

pub fn json_rpc(rng: &mut Rng, input: &[u8]) -> bool {
    let [version, body] = fields(input);
    let version = if version == "0.3" { Version::V03 } else { Version::V1 };
    let decoded =
        Request::parse(&body).and_then(|call| call.operation(call.method(version)?, version));
    perform(rng, decoded, Responder { binding: Binding::JsonRpc { id: Value::Null }, version })
}

pub fn any_rest(rng: &mut Rng) -> Vec<u8> {
    let list = "status=TASK_STATE_WORKING&pageSize=5&pageToken=MTp0&includeArtifacts=true&statusTimestampAfter=2026-01-02T03:04:05Z";
    let calls = [
        ("POST", "message:send", "", send(rng, Version::V1)),
        ("POST", "acme/message:stream", "A2A-Version=1.0", send(rng, Version::V1)),
        ("GET", "tasks", list, Value::Null),
        ("GET", "tasks/a%20b", "historyLength=2", Value::Null),
        ("POST", "tasks/t:cancel", "", json!({"id": "other"})),
        ("POST", "tasks/t/pushNotificationConfigs", "", push_config()),
        ("DELETE", "acme/tasks/t/pushNotificationConfigs/p", "", Value::Null),
    ];
    let (verb, path, query, body) = pick(rng, &calls);
    let path = if rng.u8(..4) == 0 { spoil_text(rng, path) } else { path.to_string() };
    let body = if body.is_null() { String::new() } else { spoil(rng, body, &calls[0].3) };
    lines(&[verb, &path, &spoil_text(rng, query), &body])
}

pub fn rest(rng: &mut Rng, input: &[u8]) -> bool {
    let [verb, path, query, body] = fields(input);
    let decoded = Route::find(&verb, &path).and_then(|route| route.operation(&query, &body));
    perform(rng, decoded, Responder { binding: Binding::Rest, version: Version::V1 })
}

pub fn any_grpc(rng: &mut Rng) -> Vec<u8> {
    let mut params = send(rng, Version::V1);
    params["configuration"] = json!({"historyLength": 3, "returnImmediately": true});
    let pool = DescriptorPool::decode(DESCRIPTORS).unwrap();
    let request = pool.get_message_by_name("lf.a2a.v1.SendMessageRequest").unwrap();
    let mut bytes = DynamicMessage::deserialize(request, params).unwrap().encode_to_vec();
    for _ in 0..rng.u8(..3) {
        let index = rng.usize(..bytes.len());
        bytes[index] = rng.u8(..);
    }
    bytes
}

pub fn grpc(rng: &mut Rng, input: &[u8]) -> bool {
    let names = ["SendMessage", "SendMessage", "ListTasks", "CreateTaskPushNotificationConfig"];
    let rpc = Rpc::named(names[rng.usize(..names.len())]).unwrap();
    let params = rpc.count_values(input).and_then(|_| rpc.params(input.to_vec().into()));
    let decoded = params.and_then(|params| Operation::decode(rpc.method, Version::V1, params));
    perform(rng, decoded, Responder { binding: Binding::Rest, version: Version::V1 })
}

/// Goes as far as an operation does without I/O. A refusal must be well-formed.
fn perform(rng: &mut Rng, decoded: Result<Operation, A2aError>, responder: Responder) -> bool {
    let performed = decoded.and_then(|operation| match operation {
        Operation::Send(request) | Operation::SendStreaming(request) => {
            request.check()?;
            let message = request.message;
            for text in message.parts.iter().filter_map(|part| part.as_text()) {
                session_references(text);
            }
            let question = json!({"id": "colour", "question": "?", "options": [{"label": "red"}], "multiSelect": true});
            for asked in [json!({"toolName": "write"}), json!({"questions": [question]})] {
                let asked = DshRequest::new("approval/request", "r".into(), asked).unwrap();
                let _ = reply::read(&asked, &message, Style::Standard);
            }
            Session::start(incoming(message), rng.bool()).iter_mut().for_each(Session::settle);
            Ok(())
        }
        Operation::List(request) => request.page_size().and(Cursor::from_token(&request.page_token)).map(drop),
        Operation::SetPush(config) => config.check("").map(drop),
        _ => Ok(()),
    });
    let Err(error) = performed else { return true };
    let reply: Value = serde_json::from_slice(&responder.error(&error)).unwrap();
    assert!(reply["error"]["code"].is_i64() && reply["error"]["message"].is_string(), "{reply}");
    false
}

pub fn any_chat(rng: &mut Rng) -> Vec<u8> {
    let parts = json!([
        {"type": "text", "text": "hi"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}},
        {"type": "file", "file": {"file_data": "data:text/plain;base64,aGk=", "filename": "a.txt"}},
    ]);
    let messages = json!([
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": "hello", "tool_calls": [{"id": "c"}]},
        {"role": "user", "content": "allow"},
    ]);
    let request = json!({"model": "default", "messages": messages, "stream": true, "stream_options": {"include_usage": true}, "n": 1});
    spoil(rng, &request, &request).into()
}

pub fn chat(_: &mut Rng, input: &[u8]) -> bool {
    let request = ChatRequest::parse(&String::from_utf8_lossy(input));
    let Ok(chat) = request.and_then(|it| it.into_chat(&Namespace::default())) else { return false };
    chat.key();
    chat.all_parts();
    for Resumption { first_new, .. } in chat.resumptions() {
        let _ = (chat.answer_before(first_new), chat.words_from(first_new));
        chat.parts_from(first_new);
    }
    true
}

pub fn any_gateway(rng: &mut Rng) -> Vec<u8> {
    let content = json!([{"type": "text", "text": "hi dsh-session:InMi"}]);
    let child = json!({"kind": "subagent", "parentSessionId": "s", "childSessionId": "c", "mode": "unknown"});
    let answers = json!({"answers": [{"id": "colour", "selected": ["red"]}]});
    let calls = [
        (
            "session/prompt",
            json!({"request": {"requestId": "r", "sessionId": "s", "content": content}}),
        ),
        (
            "session/create",
            json!({"request": {"sessionId": "s", "cwd": "/w", "agentPreset": "ptc"}}),
        ),
        ("session/page", json!({"request": {"address": child, "throughSeq": 9}})),
        ("session/delete", json!({"request": {"sessionId": "s"}})),
        ("userQuestions/answer", json!({"agentId": "s", "answer": answers})),
        (
            "$events/result",
            json!({"eventId": "e", "outcome": {"kind": "result", "value": answers}}),
        ),
    ];
    let (method, args) = pick(rng, &calls);
    let call = json!({"type": "client-request", "rpcId": "1", "method": method, "payload": {"args": args}});
    lines(&[method, &spoil(rng, &call, &calls[0].1)])
}

pub fn gateway(_: &mut Rng, input: &[u8]) -> bool {
    let [method, body] = fields(input);
    let Ok(envelope) = Envelope::parse(&body) else { return false };
    let args = envelope.payload.args;
    strings_in(&args).into_iter().for_each(|text| _ = session_references(text));
    let Ok(call) = Call::read(&method, &args) else { return false };
    // Access is checked for this session, so it must be the one that dsh will be told.
    if let Call::Prompt(id) | Call::Delete(id) = call {
        assert_eq!(args["request"]["sessionId"], id.as_str());
    }
    true
}
