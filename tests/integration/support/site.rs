//! A web server that answers as a test says, and keeps what it was asked.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};

pub struct Site {
    /// With its port.
    pub address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Site {
    /// `ip` is on loopback.
    pub fn on(
        ip: &str,
        answer: impl Fn(&HttpRequest, &[u8]) -> HttpResponse + Clone + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind((ip, 0)).unwrap();
        let site =
            Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = site.requests.clone();
        let handle = move |request: HttpRequest, body: web::Bytes| {
            let headers = request
                .headers()
                .iter()
                .map(|(name, value)| format!(" {name}={}", value.to_str().unwrap()));
            let (method, uri, headers) =
                (request.method(), request.uri(), String::from_iter(headers));
            requests.lock().unwrap().push(format!("{method} {uri}{headers}"));
            std::future::ready(answer(&request, &body))
        };
        let app = move || {
            App::new()
                .app_data(web::PayloadConfig::new(16 << 20))
                .default_service(web::to(handle.clone()))
        };
        let serve = async {
            HttpServer::new(app).workers(1).disable_signals().listen(listener).unwrap().run().await
        };
        std::thread::spawn(move || actix::System::new().block_on(serve));
        site
    }

    /// Each with its headers.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}
