//! An MCP client that works on plain JSON.

use futures_util::stream::{self, BoxStream, StreamExt};
use reqwest::{Method, RequestBuilder, Response};

use super::*;

pub const MCP_CURRENT: &str = "2026-07-28";
pub const MCP_WITH_SESSIONS: &str = "2025-11-25";

#[derive(Clone)]
pub struct Mcp {
    pub client: A2a,
    /// `None` in the current revision.
    pub session: Option<String>,
    capabilities: Value,
}

impl Mcp {
    pub fn new(client: &A2a) -> Self {
        Self { client: client.clone(), session: None, capabilities: json!({}) }
    }

    pub fn eliciting(self) -> Self {
        Self { capabilities: json!({"elicitation": {"form": {}}}), ..self }
    }

    pub async fn initialize(&self) -> Response {
        let info = json!({"name": "test", "version": "1"});
        let params = json!({"protocolVersion": MCP_WITH_SESSIONS, "capabilities": self.capabilities, "clientInfo": info});
        self.post(json!({"id": 0, "method": "initialize", "params": params})).await
    }

    pub async fn in_session(mut self) -> Self {
        let response = self.initialize().await;
        self.session = Some(response.headers()["mcp-session-id"].to_str().unwrap().to_owned());
        assert_eq!(self.post(json!({"method": "notifications/initialized"})).await.status(), 202);
        self
    }

    pub fn request(&self, method: Method) -> RequestBuilder {
        let request = self.client.request(method, "/mcp");
        let request = request.header("accept", "application/json, text/event-stream");
        match &self.session {
            Some(id) => request
                .header("mcp-session-id", id)
                .header("mcp-protocol-version", MCP_WITH_SESSIONS),
            None => request,
        }
    }

    pub async fn post(&self, mut message: Value) -> Response {
        let mut request = self.request(Method::POST);
        message["jsonrpc"] = "2.0".into();
        if self.session.is_none() && message["method"] != "initialize" {
            request = request.header("mcp-protocol-version", MCP_CURRENT);
            request = request.header("mcp-method", text(&message["method"]));
            if let Some(name) = message["params"]["name"].as_str() {
                request = request.header("mcp-name", name);
            }
            let meta = &mut message["params"]["_meta"];
            meta["io.modelcontextprotocol/protocolVersion"] = MCP_CURRENT.into();
            meta["io.modelcontextprotocol/clientCapabilities"] = self.capabilities.clone();
            meta["io.modelcontextprotocol/clientInfo"] = json!({"name": "test", "version": "1"});
        }
        request.json(&message).send().await.unwrap()
    }

    /// What the server sends about a request, whose id is `id`.
    pub async fn open(&self, id: &str, method: &str, params: Value) -> BoxStream<'static, Value> {
        let response = self.post(json!({"id": id, "method": method, "params": params})).await;
        match response.headers().get("content-type") {
            Some(kind) if kind == "text/event-stream" => json_events(response),
            _ => stream::iter([response.json().await.unwrap()]).boxed(),
        }
    }

    /// The whole response.
    pub async fn respond(&self, method: &str, params: Value) -> Value {
        let messages = self.open(&unique(), method, params).await;
        messages.collect::<Vec<_>>().await.pop().unwrap()
    }

    pub async fn call(&self, name: &str, arguments: Value) -> Value {
        let params = json!({"name": name, "arguments": arguments});
        let mut response = self.respond("tools/call", params).await;
        assert!(response["result"].is_object(), "{response}");
        response["result"].take()
    }

    /// The structured content of a call that succeeds.
    pub async fn done(&self, name: &str, arguments: Value) -> Value {
        let mut result = self.call(name, arguments).await;
        assert_eq!(result["isError"], false, "{result}");
        result["structuredContent"].take()
    }

    /// The text of a call that fails.
    pub async fn failure(&self, name: &str, arguments: Value) -> String {
        let result = self.call(name, arguments).await;
        assert_eq!(result["isError"], true, "{result}");
        text(&result["content"][0]["text"]).to_owned()
    }
}
