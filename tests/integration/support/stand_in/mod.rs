//! Speaks dsh's protocol far faster than dsh can, for the benchmarks. It knows one prompt,
//! `@stream COUNT PAUSE_MS`. `tests/integration/stand_in.rs` holds it to the real dsh.

mod session;

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::TcpListener;
use std::rc::Rc;

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use actix_ws::Message;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::*;
use session::Session;

/// The 16 bytes of one delta.
pub fn padded_word(n: usize) -> String {
    format!("w{n:014} ")
}

/// Returns its URL.
pub fn start_stand_in() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let sign_in =
        async || HttpResponse::SeeOther().insert_header(("set-cookie", "dsh=stand-in")).finish();
    let app = move || {
        App::new()
            .app_data(web::Data::new(Host::default()))
            .route("/", web::get().to(sign_in))
            .route("/api/remote.mux", web::get().to(socket))
            .route("/api/{method:.*}", web::post().to(call))
    };
    let serve = async move {
        let server = HttpServer::new(app).workers(1).tcp_nodelay(true).disable_signals();
        server.listen(listener).unwrap().run().await
    };
    std::thread::spawn(move || actix::System::new().block_on(serve));
    url
}

#[derive(Default)]
struct Host {
    sessions: RefCell<HashMap<String, Rc<RefCell<Session>>>>,
    watchers: RefCell<Vec<Rc<Stream>>>,
}

/// It is open while its socket holds it.
struct Stream {
    id: Value,
    frames: UnboundedSender<String>,
}

impl Stream {
    fn item(&self, json: impl std::fmt::Display) {
        let _ =
            self.frames.send(format!(r#"{{"type":"item","streamId":{},"value":{json}}}"#, self.id));
    }
}

impl Host {
    fn find(&self, id: &Value) -> Result<Rc<RefCell<Session>>, Value> {
        let absent =
            || json!({"code": "session/not-found", "message": "no such session", "details": {}});
        self.sessions.borrow().get(text(id)).cloned().ok_or_else(absent)
    }

    fn emit(&self, event: &str, args: Value) {
        let item = json!({"type": "emit", "event": format!("api-session/{event}"), "args": args});
        self.watchers.borrow().iter().for_each(|stream| stream.item(&item));
    }
}

async fn call(body: web::Json<Value>, host: web::Data<Host>) -> HttpResponse {
    let result = match perform(text(&body["method"]), &body["payload"]["args"]["request"], host) {
        Ok(value) => json!({"ok": true, "value": value}),
        Err(error) => json!({"ok": false, "error": error}),
    };
    HttpResponse::Ok()
        .json(json!({"type": "server-response", "rpcId": body["rpcId"], "result": result}))
}

fn perform(method: &str, request: &Value, host: web::Data<Host>) -> Result<Value, Value> {
    let id = &request["sessionId"];
    Ok(match method {
        "session/create" => {
            let session = Session::new(text(id), &request["cwd"]);
            (0..2).for_each(|_| host.emit("added", json!([session.summary()])));
            host.sessions.borrow_mut().insert(text(id).to_owned(), Rc::new(RefCell::new(session)));
            json!({"sessionId": id, "agentPreset": "standard"})
        }
        "session/prompt" => {
            actix::spawn(session::run_turn(host.find(id)?, request.clone(), host));
            json!({"accepted": true})
        }
        "session/list" => {
            let sessions = host.sessions.borrow();
            json!({"items": sessions.values().map(|session| session.borrow().summary()).collect::<Vec<_>>()})
        }
        "session/projections" => host.find(id)?.borrow().summary()["projections"].take(),
        "session/page" => {
            host.find(&request["address"]["sessionId"])?.borrow().page(&request["throughSeq"])
        }
        _ => panic!("the stand-in has no {method}"),
    })
}

async fn socket(request: HttpRequest, body: web::Payload, host: web::Data<Host>) -> HttpResponse {
    let (response, mut socket, mut incoming) = actix_ws::handle(&request, body).unwrap();
    let (frames, mut outgoing) = unbounded_channel::<String>();
    let mut pinger = socket.clone();
    actix::spawn(async move {
        while pinger.ping(b"").await.is_ok() {
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
    });
    actix::spawn(async move {
        while let Some(frame) = outgoing.recv().await
            && socket.text(frame).await.is_ok()
        {}
    });
    actix::spawn(async move {
        let mut open = HashMap::new();
        while let Some(Ok(message)) = incoming.recv().await {
            let Message::Text(frame) = message else { continue };
            let frame: Value = serde_json::from_str(&frame).unwrap();
            let stream = Rc::new(Stream { id: frame["streamId"].clone(), frames: frames.clone() });
            if frame["type"] == "cancel" {
                open.remove(&stream.id);
            } else if frame["endpoint"] == "$events" {
                stream.item(json!({"type": "ready", "clientId": unique(), "host": {"home": ""}}));
                host.watchers.borrow_mut().push(stream);
            } else {
                match host.find(&frame["payload"]["args"]["request"]["address"]["sessionId"]) {
                    Ok(session) => {
                        session.borrow_mut().follow(&stream);
                        open.insert(stream.id.clone(), stream);
                    }
                    Err(error) => {
                        _ = frames.send(
                            json!({"type": "error", "streamId": stream.id, "error": error})
                                .to_string(),
                        )
                    }
                }
            }
        }
    });
    response
}
