//! A client of OpenAI's chat API that keeps a chat's messages, as a chat UI does.

use futures_util::StreamExt;
use reqwest::{Method, Response};

use super::*;

#[derive(Clone)]
pub struct Chat {
    pub client: A2a,
    pub messages: Vec<Value>,
    /// The other keys of each request.
    pub options: Value,
    /// The last completion. That of a stream is put together from its chunks.
    pub last: Value,
}

impl Chat {
    pub fn new(client: &A2a, is_streamed: bool) -> Self {
        let options = json!({"model": "default", "stream": is_streamed, "stream_options": {"include_usage": true}});
        Self { client: client.clone(), messages: Vec::new(), options, last: Value::Null }
    }

    pub fn add(&mut self, role: &str, content: impl Into<Value>) -> &mut Self {
        self.messages.push(json!({"role": role, "content": content.into()}));
        self
    }

    pub async fn post(&self) -> Response {
        let mut body = self.options.clone();
        body["messages"] = json!(self.messages);
        self.client.request(Method::POST, "/v1/chat/completions").json(&body).send().await.unwrap()
    }

    /// Sends a message of the user's, keeps the answer, and returns it.
    pub async fn say(&mut self, content: impl Into<Value>) -> String {
        self.add("user", content).complete().await
    }

    pub async fn complete(&mut self) -> String {
        let response = self.post().await;
        assert_eq!(response.status(), 200, "{}", response.text().await.unwrap());
        self.last = match self.options["stream"] == true {
            true => joined(json_events(response).collect().await),
            false => response.json().await.unwrap(),
        };
        let answer = text(&self.last["choices"][0]["message"]["content"]).to_owned();
        self.add("assistant", &*answer);
        answer
    }

    /// Of the last completion.
    pub fn context(&self) -> String {
        text(&self.last["dsh"]["contextId"]).to_owned()
    }
}

fn joined(chunks: Vec<Value>) -> Value {
    let [pieces @ .., closing, usage, done] = &chunks[..] else { panic!("{chunks:?}") };
    assert_eq!((&usage["choices"], text(done)), (&json!([]), "[DONE]"), "{chunks:?}");
    let all = |key: &str| -> String {
        pieces.iter().filter_map(|chunk| chunk["choices"][0]["delta"][key].as_str()).collect()
    };
    let mut whole = closing.clone();
    whole["usage"] = usage["usage"].clone();
    whole["choices"][0]["message"] = json!({"role": all("role"), "content": all("content"), "reasoning_content": all("reasoning_content")});
    whole
}
