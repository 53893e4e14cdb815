use std::net::{Ipv4Addr, TcpListener};

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};

use super::guard::Guard;
use super::*;
use crate::a2a::push::PushConfig;
use crate::secret::Secret;

/// Redirects to whatever follows the `?`, and otherwise serves five bytes.
fn redirector() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let respond = async |request: HttpRequest| match request.query_string() {
        "" => HttpResponse::Ok().body("bytes"),
        target => HttpResponse::TemporaryRedirect().insert_header(("location", target)).finish(),
    };
    let server = HttpServer::new(move || App::new().default_service(web::to(respond)));
    actix::spawn(server.workers(1).disable_signals().listen(listener).unwrap().run());
    port
}

async fn outcome(fetcher: &Fetcher, url: &str, max_bytes: usize) -> String {
    let mut bytes = Vec::new();
    match fetcher.fetch(&url.parse().unwrap(), max_bytes, &mut bytes).await {
        Ok(_) => String::from_utf8(bytes).unwrap(),
        Err(error) => error.to_string(),
    }
}

#[actix::test]
async fn every_hop_is_checked() {
    let port = redirector();
    // One loopback address plays the public internet, and the others the private network.
    let fetcher = Fetcher::guarded(Guard { allows: |ip| ip == Ipv4Addr::LOCALHOST }).unwrap();
    let here = format!("http://127.0.0.1:{port}/");
    assert_eq!(outcome(&fetcher, &format!("{here}?{here}"), 5).await, "bytes");
    for private in ["127.0.0.2", "[::1]", "0x7f000002"] {
        let url = format!("{here}?http://{private}:{port}/");
        assert!(outcome(&fetcher, &url, 5).await.contains("is private"), "{private}");
    }
    assert_eq!(outcome(&fetcher, &format!("{here}{}", "?/".repeat(5)), 5).await, "bytes");
    assert!(outcome(&fetcher, &format!("{here}{}", "?/".repeat(6)), 5).await.contains("redirects"));
    assert!(outcome(&fetcher, &here, 4).await.contains("download_bytes"));
}

#[actix::test]
async fn a_name_is_judged_by_what_it_resolves_to() {
    let url = format!("http://localhost:{}/", redirector());
    assert!(outcome(&Fetcher::new(false).unwrap(), &url, 5).await.contains("is private"));
    assert_eq!(outcome(&Fetcher::new(true).unwrap(), &url, 5).await, "bytes");
}

#[actix::test]
async fn a_notification_is_checked_at_every_hop_too() {
    let port = redirector();
    let notifier = Notifier::guarded(Guard { allows: |ip| ip == Ipv4Addr::LOCALHOST }).unwrap();
    let post = async |url: String| {
        let config = PushConfig { url: Secret::new(url), ..PushConfig::default() };
        notifier
            .post(&config, "application/json", |it| it.body(""))
            .await
            .map_err(|e| e.to_string())
    };
    let (here, private) =
        (format!("http://127.0.0.1:{port}/"), format!("http://127.0.0.2:{port}/"));
    assert_eq!(post(format!("{here}?{here}")).await, Ok(()));
    for url in [format!("{here}?{private}"), private] {
        assert!(post(url).await.unwrap_err().contains("is private"));
    }
}
