//! HTTP+JSON and gRPC for the A2A client, with results and errors in the form that JSON-RPC gives them.

use std::sync::LazyLock;

use bytes::{Buf, BytesMut};
use futures_util::stream::{self, BoxStream, StreamExt};
use http_body_util::BodyExt;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage};
use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use tonic_types::StatusExt;

use super::*;

/// `tests/clients/python_grpc.py` compares them with the official ones.
static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(&include_bytes!(concat!(env!("OUT_DIR"), "/a2a.bin"))[..]).unwrap()
});

#[derive(Clone)]
pub enum Binding {
    JsonRpc,
    Rest,
    Grpc(Grpc),
}

#[derive(Clone)]
pub struct Grpc {
    pub address: String,
    tenant: Value,
    http: reqwest::Client,
    metadata: Vec<(&'static str, String)>,
}

impl Grpc {
    /// `path` is `SERVICE/METHOD`.
    pub fn request(&self, path: &str) -> RequestBuilder {
        let request = self.http.post(format!("http://{}/{path}", self.address));
        let metadata = self.metadata.iter();
        let request = metadata.fold(request, |request, (key, value)| request.header(*key, value));
        request.header("content-type", "application/grpc").header("te", "trailers")
    }
}

impl A2a {
    /// Over the interface that the card names for that binding.
    pub async fn over(&self, binding: &str) -> Self {
        let card: Value = self.fetch(&self.path).await.json().await.unwrap();
        let mut interfaces = items(&card["supportedInterfaces"]).iter();
        let interface = interfaces.find(|it| it["protocolBinding"] == binding).unwrap();
        let mut client = self.clone();
        client.binding = match binding {
            "JSONRPC" => Binding::JsonRpc,
            "HTTP+JSON" => Binding::Rest,
            _ => {
                let http = reqwest::Client::builder().no_proxy().tls_certs_only([]);
                Binding::Grpc(Grpc {
                    address: text(&interface["url"]).to_owned(),
                    tenant: interface["tenant"].clone(),
                    http: http.http2_prior_knowledge().timeout(PATIENCE).build().unwrap(),
                    metadata: Vec::new(),
                })
            }
        };
        client
    }

    pub fn grpc(&self) -> &Grpc {
        let Binding::Grpc(grpc) = &self.binding else { panic!("the binding is not gRPC") };
        grpc
    }

    pub fn with_metadata(&self, key: &'static str, value: &str) -> Self {
        let (mut client, mut grpc) = (self.clone(), self.grpc().clone());
        grpc.metadata.push((key, value.to_owned()));
        client.binding = Binding::Grpc(grpc);
        client
    }

    pub(super) async fn over_rest(&self, method: &str, params: Value) -> BoxStream<'static, Value> {
        let [id, task] = ["id", "taskId"].map(|key| params[key].as_str().unwrap_or_default());
        let configs = format!("tasks/{task}/pushNotificationConfigs");
        let (verb, path) = match method {
            "SendMessage" => (Method::POST, "message:send".to_owned()),
            "SendStreamingMessage" => (Method::POST, "message:stream".to_owned()),
            "GetTask" => (Method::GET, format!("tasks/{id}")),
            "ListTasks" => (Method::GET, "tasks".to_owned()),
            "CancelTask" => (Method::POST, format!("tasks/{id}:cancel")),
            "SubscribeToTask" => (Method::POST, format!("tasks/{id}:subscribe")),
            "CreateTaskPushNotificationConfig" => (Method::POST, configs),
            "ListTaskPushNotificationConfigs" => (Method::GET, configs),
            "GetTaskPushNotificationConfig" => (Method::GET, format!("{configs}/{id}")),
            "DeleteTaskPushNotificationConfig" => (Method::DELETE, format!("{configs}/{id}")),
            "GetExtendedAgentCard" => (Method::GET, "extendedAgentCard".to_owned()),
            _ => panic!("{method}"),
        };
        let request = self.request(verb.clone(), &format!("{}/rest/{path}", self.path));
        let request =
            if verb == Method::POST { request.json(&params) } else { request.query(&params) };
        let response = request.send().await.unwrap();
        if response.headers()["content-type"] == "text/event-stream" {
            return json_events(response);
        }
        let mut body: Value = response.json().await.unwrap();
        if let Some(error) = body.get_mut("error") {
            error["data"] = error["details"].take();
        }
        stream::iter([body]).boxed()
    }

    pub(super) async fn over_grpc(
        &self,
        grpc: &Grpc,
        method: &str,
        mut params: Value,
    ) -> BoxStream<'static, Value> {
        let service = DESCRIPTORS.get_service_by_name("lf.a2a.v1.A2AService").unwrap();
        let rpc = service.methods().find(|it| it.name() == method).unwrap();
        if grpc.tenant.is_string() {
            params["tenant"] = grpc.tenant.clone();
        }
        let message = DynamicMessage::deserialize(rpc.input(), params).unwrap().encode_to_vec();
        let mut request = grpc.request(&format!("{}/{method}", service.full_name()));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response = request.body(grpc_frame(&message)).send().await.unwrap();
        let (head, mut body) = hyper::Response::<reqwest::Body>::from(response).into_parts();
        let results = async_stream::stream! {
            let (mut buffer, mut trailers) = (BytesMut::new(), head.headers);
            while let Some(frame) = body.frame().await {
                match frame.unwrap().into_data() {
                    Ok(data) => buffer.extend(data),
                    Err(last) => trailers = last.into_trailers().unwrap(),
                }
                while let Some(message) = take_message(&mut buffer) {
                    assert!(message.len() <= 4 << 20, "gRPC's clients would refuse it");
                    yield as_json_rpc(json!(DynamicMessage::decode(rpc.output(), message).unwrap()));
                }
            }
            if let Some(error) = grpc_error(&trailers) {
                yield json!({"error": error});
            }
        };
        results.boxed()
    }
}

pub fn grpc_frame(message: &[u8]) -> Vec<u8> {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat()
}

fn take_message(buffer: &mut BytesMut) -> Option<BytesMut> {
    let length = buffer.get(1..5)?.get_u32() as usize;
    (buffer.len() >= 5 + length).then(|| buffer.split_to(5 + length).split_off(5))
}

/// `None` if the call has succeeded.
pub fn grpc_error(trailers: &HeaderMap) -> Option<Value> {
    let status = tonic::Status::from_header_map(trailers).expect("there is no grpc-status");
    let details = status.get_error_details();
    let info = details.error_info().map(
        |info| json!({"reason": info.reason, "domain": info.domain, "metadata": info.metadata}),
    );
    let field = details.bad_request().map(|request| &request.field_violations[0].field);
    (status.code() != tonic::Code::Ok).then(|| {
        json!({
            "status": format!("{:?}", status.code()),
            "message": status.message(),
            "data": [info, {"fieldViolations": [{"field": field}]}],
            "retries": details.retry_info().is_some(),
        })
    })
}

/// Protobuf's JSON has `1.0` for 1 in metadata, and a time without its milliseconds if they are 0.
fn as_json_rpc(value: Value) -> Value {
    let member = |(key, value): (String, Value)| match value.as_str() {
        Some(time) if key == "timestamp" && !time.contains('.') => {
            (key, time.replace('Z', ".000Z").into())
        }
        _ => (key, as_json_rpc(value)),
    };
    match value {
        Value::Object(members) => Value::Object(members.into_iter().map(member).collect()),
        Value::Array(items) => items.into_iter().map(as_json_rpc).collect(),
        Value::Number(number) => number.to_string().trim_end_matches(".0").parse().unwrap(),
        other => other,
    }
}
