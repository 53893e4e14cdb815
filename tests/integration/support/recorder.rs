//! Stands before the scripted model, and keeps the requests that it passes on.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};

use super::*;

#[derive(Clone, Debug)]
pub struct ModelCall {
    pub key: String,
    pub body: Value,
}

pub struct Recorder {
    pub url: String,
    calls: Arc<Mutex<Vec<ModelCall>>>,
}

impl Recorder {
    pub fn start() -> Self {
        let listener = TcpListener::bind(("127.0.0.1", 0)).unwrap();
        let recorder = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            calls: Arc::default(),
        };
        let calls = web::Data::from(recorder.calls.clone());
        let app = move || {
            let app =
                App::new().app_data(calls.clone()).app_data(web::PayloadConfig::new(16 << 20));
            app.default_service(web::post().to(pass_on))
        };
        let serve = async {
            HttpServer::new(app).workers(1).disable_signals().listen(listener).unwrap().run().await
        };
        std::thread::spawn(move || actix::System::new().block_on(serve));
        recorder
    }

    /// Those that hold `text`, the calls for a title included.
    pub fn calls_with(&self, text: &str) -> Vec<ModelCall> {
        let calls = self.calls.lock().unwrap();
        calls.iter().filter(|call| call.body.to_string().contains(text)).cloned().collect()
    }
}

async fn pass_on(
    request: HttpRequest,
    body: web::Bytes,
    calls: web::Data<Mutex<Vec<ModelCall>>>,
) -> HttpResponse {
    if request.path().ends_with("/chat/completions") {
        return chat_completion();
    }
    let key = request.headers().get("x-api-key").unwrap().to_str().unwrap().to_owned();
    calls.lock().unwrap().push(ModelCall { key, body: serde_json::from_slice(&body).unwrap() });
    let url = format!("{}{}", scripted_model_url(), request.path());
    let response = http().post(url).body(body).send().await.unwrap();
    HttpResponse::Ok().content_type("text/event-stream").streaming(response.bytes_stream())
}

/// The scripted model has no OpenAI API, so this is the answer to every call in it.
fn chat_completion() -> HttpResponse {
    let delta = json!({"role": "assistant", "content": "fixed"});
    let text = json!({"choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}]});
    let usage = json!({"prompt_tokens": 30, "prompt_tokens_details": {"cached_tokens": 10}, "completion_tokens": 2});
    let usage = json!({"choices": [], "usage": usage});
    let body = format!("data: {text}\n\ndata: {usage}\n\ndata: [DONE]\n\n");
    HttpResponse::Ok().content_type("text/event-stream").body(body)
}
