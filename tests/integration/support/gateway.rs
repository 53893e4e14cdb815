//! A client of the gateway that makes the calls which ChatKit's dsh adapter documents.

use futures_util::{SinkExt, StreamExt};
use reqwest::{Method, Response};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

use super::*;

impl A2a {
    fn gateway(&self) -> String {
        format!("{}/dsh", if self.path == "/a2a" { "" } else { &self.path })
    }

    pub async fn post_call(&self, method: &str, args: Value) -> Response {
        let body = json!({"type": "client-request", "rpcId": "r1", "method": method, "payload": {"args": args}});
        self.request(Method::POST, &format!("{}/api/{method}", self.gateway()))
            .json(&body)
            .send()
            .await
            .unwrap()
    }

    /// The `result`, whether it is a value or a refusal.
    pub async fn try_call(&self, method: &str, args: Value) -> Value {
        let mut reply: Value = self.post_call(method, args).await.json().await.unwrap();
        assert_eq!(
            (&reply["type"], &reply["rpcId"]),
            (&json!("server-response"), &json!("r1")),
            "{reply}"
        );
        reply["result"].take()
    }

    pub async fn call(&self, method: &str, request: Value) -> Value {
        let mut result = self.try_call(method, json!({"request": request})).await;
        assert_eq!(result["ok"], true, "{method}: {result}");
        result["value"].take()
    }

    pub async fn create(&self) -> String {
        text(&self.call("session/create", json!({})).await["sessionId"]).to_owned()
    }

    pub async fn prompt(&self, session_id: &str, words: &str) {
        self.call("session/prompt", prompt_request(session_id, words)).await;
    }

    pub async fn sessions(&self) -> Vec<String> {
        let list = self.try_call("session/list", json!({"_request": {}})).await;
        assert_eq!(list["ok"], true, "{list}");
        items(&list["value"]["items"])
            .iter()
            .map(|item| text(&item["sessionId"]).to_owned())
            .collect()
    }

    pub async fn upload(&self, session_id: &str, bytes: &'static str) -> Response {
        let path = format!("/dsh/api/session/uploadFileBinary?sessionId={session_id}&name=a.txt");
        self.request(Method::POST, &path).body(bytes).send().await.unwrap()
    }

    pub async fn reply(&self, request: &Value, outcome: Value) -> Value {
        let args = json!({"clientId": "c", "eventId": request["eventId"], "outcome": outcome});
        self.try_call("$events/result", args).await
    }

    /// Signs in as a browser would, with the token as a subprotocol.
    pub async fn socket(&self) -> Mux {
        let protocols = self.token.as_ref().map(|token| format!("bearer, {token}"));
        let headers: Vec<_> =
            protocols.iter().map(|list| ("sec-websocket-protocol", &**list)).collect();
        self.dial("", &headers).await.unwrap()
    }

    /// An error is the status of the refusal.
    pub async fn dial(&self, query: &str, headers: &[(&'static str, &str)]) -> Result<Mux, u16> {
        self.dial_path(&format!("{}/api/remote.mux{query}", self.gateway()), headers).await
    }

    /// The first frame of one of the console's streams.
    pub async fn console(&self, endpoint: &str, args: Value) -> Value {
        let path = format!("/console/api/remote.mux?token={}", self.token.as_deref().unwrap_or(""));
        self.dial_path(&path, &[]).await.unwrap().open("s", endpoint, args).await
    }

    /// One part of the console's health page.
    pub async fn health_of(&self, name: &str) -> Value {
        let health = self.console("health", json!({})).await;
        items(&health["value"]["parts"]).iter().find(|part| part["name"] == name).unwrap().clone()
    }

    async fn dial_path(&self, path: &str, headers: &[(&'static str, &str)]) -> Result<Mux, u16> {
        Mux::connect(&(self.url.replace("http", "ws") + path), headers).await
    }
}

pub fn prompt_request(session_id: &str, words: &str) -> Value {
    json!({"requestId": unique(), "sessionId": session_id, "mode": "queue", "content": [{"type": "text", "text": words}]})
}

pub fn address(session_id: &str) -> Value {
    json!({"kind": "session", "sessionId": session_id})
}

pub fn allow() -> Value {
    json!({"kind": "result", "value": "allowed-once"})
}

pub struct Mux {
    socket: WebSocketStream<MaybeTlsStream<tokio::net::TcpStream>>,
    unread: Vec<Value>,
    /// The items that `until` went past.
    pub skipped: Vec<Value>,
}

impl Mux {
    pub async fn connect(url: &str, headers: &[(&'static str, &str)]) -> Result<Self, u16> {
        let mut request = url.into_client_request().unwrap();
        for (name, value) in headers {
            request.headers_mut().insert(*name, value.parse().unwrap());
        }
        match tokio_tungstenite::connect_async(request).await {
            Ok((socket, _)) => Ok(Self { socket, unread: Vec::new(), skipped: Vec::new() }),
            Err(Error::Http(response)) => Err(response.status().as_u16()),
            Err(error) => panic!("{error}"),
        }
    }

    pub async fn send(&mut self, frame: impl ToString) {
        self.socket.send(Message::text(frame.to_string())).await.unwrap();
    }

    /// Returns the stream's first frame.
    pub async fn open(&mut self, id: &str, endpoint: &str, args: Value) -> Value {
        self.send(json!({"type": "open", "streamId": id, "endpoint": endpoint, "payload": {"args": args}})).await;
        self.frame(id).await
    }

    /// Opens a stream named `events`.
    pub async fn watch(mut self) -> Self {
        assert_eq!(self.open("events", "$events", json!({})).await["value"]["type"], "ready");
        self
    }

    /// Opens a stream named after the session, and returns its snapshot.
    pub async fn follow(&mut self, session_id: &str) -> Value {
        let args = json!({"request": {"address": address(session_id), "assistantStream": true}});
        let mut first = self.open(session_id, "session/follow", args).await;
        assert_eq!(first["value"]["type"], "snapshot", "{first}");
        first["value"].take()
    }

    pub async fn frame(&mut self, id: &str) -> Value {
        loop {
            if let Some(at) = self.unread.iter().position(|frame| frame["streamId"] == id) {
                return self.unread.remove(at);
            }
            match self.next().await {
                // The shared dsh's news quotes other tests' answers, and one of those has a lone surrogate.
                Message::Text(text) => self.unread.extend(serde_json::from_str(&text).ok()),
                Message::Close(why) => panic!("the socket was closed: {why:?}"),
                _ => {}
            }
        }
    }

    pub async fn until(&mut self, id: &str, holds: impl Fn(&Value) -> bool) -> Value {
        loop {
            let mut frame = self.frame(id).await;
            assert_eq!(frame["type"], "item", "{frame}");
            if holds(&frame["value"]) {
                return frame["value"].take();
            }
            self.skipped.push(frame["value"].take());
        }
    }

    pub async fn request(&mut self) -> Value {
        self.until("events", |item| item["type"] == "waterfall").await
    }

    pub async fn delta(&mut self, session_id: &str) {
        self.until(session_id, |item| item["frame"]["chunk"]["type"] == "text-delta").await;
    }

    /// Reads to the turn's end. Returns the text that was streamed, and why the turn ended.
    pub async fn turn(&mut self, session_id: &str) -> (String, String) {
        self.skipped.clear();
        let end = self.until(session_id, |item| item["event"]["type"] == "turn/end").await;
        let chunks = self.skipped.iter().map(|item| &item["frame"]["chunk"]);
        let words =
            chunks.filter(|chunk| chunk["type"] == "text-delta").map(|chunk| text(&chunk["text"]));
        (words.collect(), text(&end["event"]["data"]["reason"]["kind"]).to_owned())
    }

    /// Reads to the close frame, and returns its code and reason.
    pub async fn closure(&mut self) -> (u16, String) {
        loop {
            if let Message::Close(Some(why)) = self.next().await {
                return (why.code.into(), why.reason.to_string());
            }
        }
    }

    async fn next(&mut self) -> Message {
        let reading = async {
            loop {
                match self.socket.next().await.unwrap().unwrap() {
                    Message::Ping(_) => {}
                    message => return message,
                }
            }
        };
        tokio::time::timeout(PATIENCE, reading).await.unwrap()
    }
}
