//! A receiver of push notifications.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use actix_web::http::StatusCode;
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};

use super::*;

#[derive(Clone, Debug)]
pub struct Letter {
    pub path: String,
    pub headers: Value,
    pub body: Value,
}

/// At `/hang` it never answers. At `/refuse/STATUS/COUNT` it first refuses that many.
pub struct Inbox {
    pub url: String,
    letters: Arc<Mutex<Vec<(Letter, bool)>>>,
}

impl Inbox {
    pub fn start() -> Self {
        Self::on(0)
    }

    pub fn on(port: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let inbox = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            letters: Arc::default(),
        };
        let letters = web::Data::from(inbox.letters.clone());
        let app = move || {
            let app = App::new().app_data(web::PayloadConfig::new(1 << 20));
            app.app_data(letters.clone()).default_service(web::post().to(take))
        };
        let serve = async {
            HttpServer::new(app).workers(1).disable_signals().listen(listener).unwrap().run().await
        };
        std::thread::spawn(move || actix::System::new().block_on(serve));
        inbox
    }

    pub fn taken(&self, path: &str) -> Vec<Letter> {
        let letters = self.letters.lock().unwrap();
        let taken = letters.iter().filter(|(letter, taken)| *taken && letter.path == path);
        taken.map(|(letter, _)| letter.clone()).collect()
    }

    /// What was taken at the path, once the last of it holds `text`.
    pub async fn until(&self, path: &str, text: &str) -> Vec<Letter> {
        let is_there =
            || self.taken(path).last().is_some_and(|last| last.body.to_string().contains(text));
        eventually("the notification arrives", async || is_there()).await;
        self.taken(path)
    }
}

async fn take(
    request: HttpRequest,
    body: web::Bytes,
    letters: web::Data<Mutex<Vec<(Letter, bool)>>>,
) -> HttpResponse {
    let path = request.path().to_owned();
    if path == "/hang" {
        return std::future::pending().await;
    }
    let mut letters = letters.lock().unwrap();
    let earlier = letters.iter().filter(|(letter, _)| letter.path == path).count();
    let status = match path.split('/').collect::<Vec<_>>()[..] {
        [_, "refuse", status, count] if earlier < count.parse::<usize>().unwrap() => {
            status.parse().unwrap()
        }
        _ => StatusCode::NO_CONTENT,
    };
    let headers = request
        .headers()
        .iter()
        .map(|(name, value)| (name.as_str(), value.to_str().unwrap()))
        .collect();
    letters.push((
        Letter { path, headers, body: serde_json::from_slice(&body).unwrap() },
        status.is_success(),
    ));
    HttpResponse::new(status)
}
