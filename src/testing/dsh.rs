//! A stand-in for dsh whose calls can hang or fail on demand, and whose frames the test writes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use actix_web::web::{self, Data};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer};
use serde_json::{Value, json};

use super::{soon, until};
use crate::actors::group::ActorGroup;
use crate::actors::worker::link::Link;
use crate::dsh::DshError;
use crate::dsh::sign_in::Endpoint;
use crate::metrics::Metrics;
use crate::secret::Secret;

pub struct MockDsh {
    pub url: String,
    state: Data<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// The items of `session/list`.
    pub sessions: Vec<Value>,
    /// A call of these methods is never answered.
    pub hanging: Vec<&'static str>,
    /// So many calls of each method fail.
    pub failures: HashMap<&'static str, usize>,
    /// Each call's method and arguments.
    pub calls: Vec<(String, Value)>,
    /// What the relay has sent on its sockets.
    pub frames: Vec<Value>,
    socket: Option<actix_ws::Session>,
}

impl MockDsh {
    pub fn start() -> Self {
        let state = Data::new(Mutex::new(State::default()));
        let shared = state.clone();
        let app = move || {
            let sign_in = async || HttpResponse::Ok().insert_header(("set-cookie", "a=b")).finish();
            App::new()
                .app_data(shared.clone())
                .route("/", web::get().to(sign_in))
                .route("/api/remote.mux", web::get().to(socket))
                .route("/api/{method:.*}", web::post().to(call))
        };
        let server = HttpServer::new(app).workers(1).disable_signals().bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", server.addrs()[0]);
        actix::spawn(server.run());
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// A link that is up.
    pub async fn link(&self, group: &ActorGroup, metrics: Arc<Metrics>) -> Link {
        let link = Link::start(group, Default::default(), DshError::NotRunning, metrics);
        link.connect(Endpoint { url: Secret::new(&self.url), cookie_file: None, sandbox: None });
        soon(link.connected(|_, _| false)).await.unwrap();
        link
    }

    pub async fn send(&self, stream_id: &str, value: Value) {
        let mut socket = self.state().socket.clone().unwrap();
        socket.text(item(stream_id, value)).await.unwrap();
    }

    pub async fn ask_approval(&self, session_id: &str, request_id: &str) {
        let request = json!({"toolName": "bash"});
        let item = json!({"type": "waterfall", "event": "approval/request", "eventId": request_id, "agentId": session_id, "request": request});
        self.send("0", item).await;
    }

    pub async fn close_socket(&self) {
        let socket = self.state().socket.take().unwrap();
        socket.close(None).await.unwrap();
    }

    /// Waits for a call of that method, and returns the first one's arguments.
    pub async fn called(&self, method: &str) -> Value {
        let find =
            || self.state().calls.iter().find(|call| call.0 == method).map(|call| call.1.clone());
        until(method, async || find().is_some()).await;
        find().unwrap()
    }
}

fn item(stream_id: &str, value: Value) -> String {
    json!({"type": "item", "streamId": stream_id, "value": value}).to_string()
}

async fn socket(
    request: HttpRequest,
    payload: web::Payload,
    state: Data<Mutex<State>>,
) -> HttpResponse {
    let (response, mut session, mut messages) = actix_ws::handle(&request, payload).unwrap();
    state.lock().unwrap().socket = Some(session.clone());
    actix::spawn(async move {
        let _ = session.text(item("0", json!({"type": "ready", "clientId": "relay"}))).await;
        while let Some(Ok(actix_ws::Message::Text(text))) = messages.recv().await {
            state.lock().unwrap().frames.push(serde_json::from_str(&text).unwrap());
        }
    });
    response
}

async fn call(
    method: web::Path<String>,
    body: web::Json<Value>,
    state: Data<Mutex<State>>,
) -> HttpResponse {
    let result = {
        let mut state = state.lock().unwrap();
        state.calls.push((method.clone(), body["payload"]["args"].clone()));
        if let Some(left @ 1..) = state.failures.get_mut(method.as_str()) {
            *left -= 1;
            return HttpResponse::BadGateway().finish();
        }
        match method.as_str() {
            method if state.hanging.contains(&method) => None,
            "session/page" => Some(json!({"ok": false, "error": {"code": "session/not-found"}})),
            "session/list" => Some(json!({"ok": true, "value": {"items": state.sessions}})),
            _ => Some(json!({"ok": true})),
        }
    };
    match result {
        Some(result) => HttpResponse::Ok().json(json!({"result": result})),
        None => std::future::pending().await,
    }
}
